"""T5, and the original Transformer: an encoder and a decoder."""
