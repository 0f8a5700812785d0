"""Scores a model by perplexity, passkey and needle retrieval, and lm-evaluation-harness."""
