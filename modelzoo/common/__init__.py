"""What all models share: the registry, the bases of config classes, and the API of run.py and model.py."""
