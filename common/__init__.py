"""Holds what every other folder may use, such as errors, declared options and atomic file writes."""
