"""The work that is launched on the device: reading prompts, decoding, and choosing tokens. It knows no queue."""
