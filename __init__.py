"""Pretraining of linear-attention language models. docs/reference/python.md lists the supported interface."""
