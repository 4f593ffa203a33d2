"""What the mmdet plugin loads with its framework."""
