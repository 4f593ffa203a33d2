"""The bench suite behind `tritonsafe bench`."""
