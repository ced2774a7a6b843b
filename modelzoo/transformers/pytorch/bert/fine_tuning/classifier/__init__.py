"""BERT as a classifier of a text, or of a pair of texts."""
