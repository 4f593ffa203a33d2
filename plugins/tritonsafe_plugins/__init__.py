"""The built-in plugins, one for each codebase. They use only tritonsafe's public API."""
