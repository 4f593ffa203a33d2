"""`nonzero` and `masked_select` at any size."""
