"""The checkpoint format. `reading.py` opens any version of it, and `tensors.py` writes the current one."""
