"""What the torchvision plugin loads with its framework."""
