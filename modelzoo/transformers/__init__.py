"""Transformer models and the preparation of their data."""
