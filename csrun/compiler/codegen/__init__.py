"""Generates a Python program for each stage, and the C++ kernels that it calls. Start with programs.py."""
