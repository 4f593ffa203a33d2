"""What each codebase needs besides its rows: its own rules, its repairs and its log."""
