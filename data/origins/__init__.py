"""Where text comes from: files, the hub or installed packages. `sources.py` cuts each into parts, in a fixed order."""
