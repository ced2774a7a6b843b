"""Reads what people type (flags and YAML files) and words their mistakes."""
