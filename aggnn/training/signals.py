"""Handling of SIGINT and SIGTERM during training."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from threading import current_thread, main_thread
from types import FrameType

from aggnn.errors import TrainingInterruptedError


class SignalHandler:
    """Raises `TrainingInterruptedError` on the first signal, except within `defer_signals`.

    Attributes:
        signal_number: The first signal received, or 0.
    """

    def __init__(self) -> None:
        self.signal_number = 0
        self._is_deferred = False

    @contextmanager
    def install_handlers(self) -> Iterator[None]:
        """Handle SIGINT and SIGTERM within the block. This has no effect outside the main thread."""
        numbers = (signal.SIGINT, signal.SIGTERM) if current_thread() is main_thread() else ()
        previous_handlers = {number: signal.signal(number, self._handle_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Within the block, a signal only sets `signal_number`, so that the current step can finish."""
        was_deferred, self._is_deferred = self._is_deferred, True
        try:
            yield
        finally:
            self._is_deferred = was_deferred

    def create_error(self) -> TrainingInterruptedError:
        """Return the error for the signal received, or for SIGTERM if only another rank received one."""
        number = self.signal_number or signal.SIGTERM
        return TrainingInterruptedError("training was interrupted; add --resume to continue", number)

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        # Launchers forward a signal that the process has already received. That must not interrupt the checkpoint.
        if not self.signal_number:
            self.signal_number = number
            if not self._is_deferred:
                raise self.create_error()
