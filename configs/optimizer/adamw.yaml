# The defaults in schema.py.
kind: adamw
