"""The host: its cores and memory, file locks, signals, and torch's private APIs."""
