"""csrun against stock PyTorch. `make bench` runs it, and docs/performance.md gives the method."""
