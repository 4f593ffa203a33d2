"""Task-aligned assignment, as in ultralytics and super-gradients."""
