"""Reads, verifies and replaces model folders in transformers' layout, such as those that `tnl export` writes."""
