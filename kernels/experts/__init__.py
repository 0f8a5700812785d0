"""A mixture of experts: routing, and grouped matmuls that drop no token. docs/guides/experts.md has an overview.

Each of a token's K *choices* of an expert becomes one *row*. The rows are sorted by expert, and each expert's rows are
padded to whole tiles. A grouped matmul is then a dense one with a table from tile to expert, and no shape depends on
the routing.

mixture.py                  a whole layer, from its normalised input
rule.py, routing.py         the choices and their weights, from the router's logits
plan.py                     where each choice's row lies
passes.py, op.py            the forward and backward pass of a set of experts, and the two as one op
sublayer.py, fp8.py         the layer as a fused sublayer, and its operands in FP8
step_triton.py              decoding
exchange.py                 expert parallelism
reference.py, launcher.py   the steps of the passes, in PyTorch and in Triton
"""
