"""report.html: a self-contained page, with no scripts, about the runs in a model_dir."""
