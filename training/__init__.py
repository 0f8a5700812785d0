"""The trainer. `loop.py` is a run from start to end, and the files beside it are shared by all subpackages."""
