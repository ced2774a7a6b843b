from csrun.user_input.messages import printable  # noqa: F401  # ALIAS
