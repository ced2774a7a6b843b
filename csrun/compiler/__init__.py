"""From a PyTorch model to a plan and its stage programs."""
