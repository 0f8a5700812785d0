"""What a run starts from: nothing, its own checkpoint, a parent's checkpoint or an export, and what it inherits."""
