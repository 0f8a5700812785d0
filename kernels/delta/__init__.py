"""Implements the gated delta rule in PyTorch and in Triton. `reference.py` defines it.

A call goes from `../delta_rule.py` through `op.py` to `chunked.py` for PyTorch, or to `launcher.py` for Triton.
The files `channel_*.py` extend those to a decay for each key channel, and `forget_gate.py` computes such decays.
`passes.py` has the formulas, and the interface that both of those implement.
"""
