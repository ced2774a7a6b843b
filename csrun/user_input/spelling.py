from csrun.user_input.messages import did_you_mean  # noqa: F401  # ALIAS
