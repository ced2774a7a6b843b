"""The Model Zoo's shared import paths."""
