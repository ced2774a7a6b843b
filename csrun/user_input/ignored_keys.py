from csrun.user_input.keys import *  # noqa: F403  # ALIAS
