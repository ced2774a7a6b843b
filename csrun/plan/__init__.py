"""The compiler's decisions as plain data and pure functions: stages, their wiring and the 1F1B schedule."""
