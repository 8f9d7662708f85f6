"""The errors that the command line turns into exit statuses."""


class InputError(ValueError):
    """Bad input from the user: exit status 2. The message names the place and the cause."""


class BackendError(RuntimeError):
    """A back end cannot run here: exit status 2. The message says what to install."""
