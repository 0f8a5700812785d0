"""Resolves the user's config into the one that runs. Nothing here writes files or communicates."""
