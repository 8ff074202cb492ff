class InputError(ValueError):
    """A file, a setting or an argument is wrong. The message says which, and why."""


class SubnetError(InputError):
    """A subnet or a search space is malformed, or does not fit its supernet."""
