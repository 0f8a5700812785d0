"""Reads the shares in DeepSpeed's checkpoint files: for another number of ranks, or as whole weights."""
