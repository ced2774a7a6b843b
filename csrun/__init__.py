"""The Cerebras workflow without a wafer."""

__version__ = "0.1.0"
