"""What every Python process loads at start-up. It imports nothing."""
