"""Where a run's figures go: metrics.jsonl, the progress bar, W&B, TensorBoard and the profile."""
