"""Reference models and their tools, under the import paths of the Cerebras Model Zoo."""
