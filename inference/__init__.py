"""Generates text from a trained model, for many prompts at once, and serves it.

Start with `engine.py`. Its scheduler prefills each request's prompt (`device/prefill.py`) and then decodes it in one
slot of a running batch (`device/decoder.py`). `generation.py` is `tnl generate`, and `server/` is `tnl serve`.
"""
