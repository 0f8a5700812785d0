"""Callbacks, which run after each step and add to its metrics. `base.py` has their interface."""
