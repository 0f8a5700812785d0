"""Runs one optimizer step: the forward and backward passes of its micro-batches, and the update."""
