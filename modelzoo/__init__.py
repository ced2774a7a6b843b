"""Models, and the import paths that Cerebras Model Zoo users know."""
