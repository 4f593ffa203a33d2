"""The strided copy behind a reshape that cannot be a view."""
