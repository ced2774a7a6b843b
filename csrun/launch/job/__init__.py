"""A job's description, its record on disk, and the process that supervises it."""
