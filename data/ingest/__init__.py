"""Tokenises a source into a prepared folder. Nothing here runs during training steps."""
