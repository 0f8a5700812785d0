"""Generates text from a trained model, for many prompts at once, and serves it.

`engine.py` is the way in. It takes each request through `device/reading.py`, which reads its prompt, and then through
a slot of `device/decoder.py`, which gives it tokens.
"""
