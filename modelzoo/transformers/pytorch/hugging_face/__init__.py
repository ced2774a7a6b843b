"""Fine-tunes any `transformers` model from a params file."""
