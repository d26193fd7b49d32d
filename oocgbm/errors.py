"""The errors that a user can put right. The command line prints each as one `error:` line, without a traceback."""


class InputError(ValueError):
    """A data file, array or model file cannot be used. The message names the cause and the place."""


class ParameterError(InputError):
    """A parameter is unknown, out of range, unsupported, or at odds with the data or the machine."""

    def __init__(self, *args: object, parameter: str | None = None) -> None:
        super().__init__(*args)
        self.parameter = parameter
        """The main name (not an alias) of the parameter whose value was refused, or None if it is not known."""
