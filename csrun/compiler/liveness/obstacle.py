from csrun.compiler.liveness.diagnostics import attention_biases, describe_weak_mask  # noqa: F401  # ALIAS
