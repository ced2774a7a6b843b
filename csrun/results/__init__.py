"""What a run leaves in its model_dir for people to read."""
