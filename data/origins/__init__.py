"""Finds the text of a source in files, on the hub or in installed packages, and lists it in a fixed order."""
