"""The exceptions for conditions that the user can correct. The command line prints each as one line."""


class InputError(ValueError):
    """Raised for an invalid argument, file, dataset or setting. It is a subclass of `ValueError`.

    The message is one line that names the input, the cause and the fix. Operators raise it for a tensor of the wrong
    shape, dtype or device. The command line prints the message without a traceback.

    Args:
        *args: The message, as for `ValueError`. `str(error)` returns it.
    """


class NonFiniteError(InputError):
    """The model's loss or output is NaN or infinite."""


class TrainingInterruptedError(Exception):
    """Training has stopped because it received the signal number `signal`."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, or the name of its type if the message is empty."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
