"""The simulated wafer: its fabric of tiles, and the placement of layers on it."""
