"""The built-in plugins, with a package for each framework. docs/contributing.md is the guide.

A package's `__init__` loads with torch, and only says how to load the rest. Its `patches` has the
rows, and its `known.json` the releases. `common` has what several frameworks share.
"""
