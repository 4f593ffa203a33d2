"""What the super_gradients plugin loads with its framework."""
