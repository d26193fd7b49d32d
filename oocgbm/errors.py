"""The errors that a user can put right. The command line prints each as one `error:` line, without a traceback."""


class InputError(ValueError):
    """A data file, array or model file cannot be used. The message names the cause and the place."""


class ParameterError(InputError):
    """A parameter is unknown, out of range, unsupported, or at odds with the data or the machine."""

    def __init__(self, *args: object, parameter: str | None = None) -> None:
        super().__init__(*args)
        self.parameter = parameter
        """The main name (not an alias) of the parameter whose value was refused, or None if it is not known."""


# LightGBM raises a built-in error in these cases. Each class is that error too, so that any script catches it.


class InputTypeError(InputError, TypeError):
    """Data, or what a user's function returned, is of a type that cannot be used."""


class ParameterTypeError(ParameterError, TypeError):
    """A parameter's value is of a type that cannot be used."""


class UnknownChoiceError(ParameterError, KeyError):
    """An argument is none of the words that it may be."""

    __str__ = ParameterError.__str__  # A KeyError would show its message in quotes.


class MissingAttributeError(ParameterError, AttributeError):
    """An object lacks what the call needs, as a loaded Booster lacks training data."""
