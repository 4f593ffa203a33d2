"""`tritonsafe scan`: what training will meet in a data set. It does not import torch."""
