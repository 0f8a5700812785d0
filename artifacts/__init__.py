"""The files that training writes and that everything else reads: run folders and checkpoints.

docs/reference/formats.md describes them. Nothing here imports DeepSpeed or the training loop.
"""
