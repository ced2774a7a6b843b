"""Chooses the fastest plan that fits in memory, from a cost model and from kernel timings on this host."""
