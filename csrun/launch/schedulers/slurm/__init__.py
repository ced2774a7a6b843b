"""The Slurm scheduler. The program that runs on each Slurm node is ../slurm_node.py."""
