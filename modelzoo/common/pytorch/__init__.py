"""The Model Zoo's 1.x PyTorch import paths."""
