"""The benchmarks of `tnl bench`, one in each folder.

A folder's `__init__.py` declares its options and needs no PyTorch, so that --help is quick. `run` in its `measure.py`
measures, and writes NAME.json and NAME.md.
"""
