"""Turns a planned graph into a Python program for each stage, and C++ kernels for them."""
