"""report.html: one page, with no script and nothing to fetch, on what the runs in a model_dir did."""
