"""What the plugins for top-k assigners share. docs/architecture.md explains the method."""
