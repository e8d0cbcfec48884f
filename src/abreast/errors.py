"""The error for a mistake that the user can mend."""


class InputError(ValueError):
    """Bad data, a bad setting or a bad reward. Every rank raises it, with the same message."""
