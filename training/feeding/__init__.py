"""Data loading: which text a run reads, and which tokens each rank gets for training and validation."""
