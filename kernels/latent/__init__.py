"""Decodes with latent attention over a cache of latents. Training uses the ordinary softmax-attention kernels."""
