"""Loads trained weights as a transformers model, and exports them. `artifacts/export/` defines an export's files."""
