"""The one exception that reaches users as a message."""


class UserError(Exception):
    """A fault that the user can mend. The text names its cause and the remedy; no traceback is shown."""
