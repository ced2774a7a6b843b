"""The host: cores and memory, worker processes, file locks, signals, and torch's private APIs."""
