"""A fully connected classifier for MNIST-format images."""
