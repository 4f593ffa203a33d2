"""What the user is told: the log, repairs and their file, and explanations."""
