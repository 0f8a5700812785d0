# TransNormerLLM: the defaults in model/architecture.py.
at_size:
  15b:
    gate_rank: 16  # The released model has this rank.
