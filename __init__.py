"""Pretraining of linear-attention language models. docs/python.md lists the supported interface."""
