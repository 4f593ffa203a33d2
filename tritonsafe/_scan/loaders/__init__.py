"""What each framework's loader does with labels. Tests hold these rules to the real loaders."""
