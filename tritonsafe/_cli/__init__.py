"""The `tritonsafe` command."""
