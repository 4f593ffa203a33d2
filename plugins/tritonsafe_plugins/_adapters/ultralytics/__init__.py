"""What the ultralytics plugin loads with its framework."""
