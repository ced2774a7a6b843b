from csrun.compiler.planning.live_tokens import batch_tensors, typical_masks  # noqa: F401  # ALIAS

samples_of = batch_tensors  # ALIAS
