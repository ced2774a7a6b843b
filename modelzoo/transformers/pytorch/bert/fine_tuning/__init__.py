"""Models that start from a pre-trained BERT."""
