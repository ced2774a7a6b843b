"""What is kept of each job, and the phase that follows from it."""
