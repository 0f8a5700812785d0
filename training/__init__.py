"""The trainer. Only this folder knows DeepSpeed and wandb."""
