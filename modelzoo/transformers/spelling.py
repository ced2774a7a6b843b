"""Where the zoo's model folders, and users' copies of them, find `any_case`."""

from csrun.user_input.synonyms import any_case

__all__ = ["any_case"]
