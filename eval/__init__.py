"""Measurements: speed benchmarks, model scores and their figures."""
