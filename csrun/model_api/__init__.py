"""What a model may call while it runs: metrics, summaries and step closures."""
