"""The files that a run writes to its model_dir: TensorBoard events, performance figures and the report."""
