from csrun.user_input.keys import MicroBatchSize  # noqa: F401  # ALIAS
