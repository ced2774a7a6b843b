"""Commands that work on the files of any model."""
