"""Turns a pretrained transformer, the teacher, into a student whose mixers are mostly linear. This is `tnl convert`.

`pipeline.py` runs the stages in order, and `progress.py` records those that are done. `keys.py`, `plan.py` and
`text.py` turn the command into the student's architecture and the configs of its runs. The other files are the stages
that are no run.
"""
