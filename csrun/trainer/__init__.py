"""The Trainer, and what it needs around its loop: the device, checkpoints, logs and exits."""
