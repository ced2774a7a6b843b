"""What every executor shares: batches, optimizers, rate schedules, metrics, checkpoints."""
