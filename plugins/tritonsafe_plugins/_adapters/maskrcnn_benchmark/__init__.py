"""What the maskrcnn_benchmark plugin loads with its framework."""
