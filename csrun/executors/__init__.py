"""The ways to compute training steps: eager PyTorch, DDP and the compiled pipeline."""
