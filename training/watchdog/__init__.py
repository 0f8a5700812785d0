"""Ends a job in which a rank hangs or dies, and names that rank.

`watch.py` and `heartbeat.py` run inside each rank. The other files run in the rank's monitor, a small child process
that keeps working when the rank is stopped or never returns to Python. They import only the standard library and each
other.
"""
