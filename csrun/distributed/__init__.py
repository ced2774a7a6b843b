"""Communication between the processes of a job on several nodes or under torchrun."""
