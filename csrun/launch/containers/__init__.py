"""Container runtimes decide what a job can see."""
