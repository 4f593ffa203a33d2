"""`tritonsafe why`, which explains a run from its records. It does not import torch."""
