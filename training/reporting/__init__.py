"""A run's metrics, and how they reach the terminal, the run folder and wandb."""
