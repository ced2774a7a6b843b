"""The one exception that reaches users as a message."""


class UserError(Exception):
    """A fault that the user can mend. The text names its cause and the remedy; no traceback is shown."""


class CannotCompile(UserError):
    """The compiled programs cannot do what the model does. Plain PyTorch may still be able to run it."""


class OpFailed(UserError):
    """One of the model's ops raised an exception in a stage."""
