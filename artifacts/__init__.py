"""The files that training writes and that everything else reads: run folders, checkpoints and exports.

docs/reference/formats.md describes them. Nothing here imports DeepSpeed or the training loop.
"""
