"""Reduces gradients between ranks in buckets, with `torch.distributed` alone."""
