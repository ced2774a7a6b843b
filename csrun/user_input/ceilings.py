from csrun.user_input.keys import CEILINGS  # noqa: F401  # ALIAS
