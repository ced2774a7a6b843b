"""Re-exports `any_case` for the model folders. Users' copies import it from here, so this path must stay."""

from csrun.user_input.section import any_case

__all__ = ["any_case"]
