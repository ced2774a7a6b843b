"""Times kernels on this host, and chooses the plan that is fastest and fits."""
