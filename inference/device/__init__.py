"""The work that runs on the device: prefill, decoding and sampling. It knows nothing of the queue."""
