"""TensorBoard event files for losses, learning rates and validation metrics."""

import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from aggnn.runtime import distributed
from aggnn.runtime.files import create_write_error


class ScalarWriter:
    """Appends scalars to an event file in `directory`, on rank 0 only.

    It writes in the caller's thread: the background thread of `SummaryWriter` fails with a traceback on a full disk.
    """

    def __init__(self, directory: Path) -> None:
        self._path = directory / f"events.out.tfevents.{time.time_ns()}"

    def add_scalars(self, group: str, scalars: Mapping[str, float], step: int) -> None:
        """Write each of `scalars` at `step`, with the tag "group/name"."""
        if distributed.get_rank():
            return
        values = [Summary.Value(tag=f"{group}/{name}", simple_value=value) for name, value in scalars.items()]
        event = Event(wall_time=time.time(), step=step, summary=Summary(value=values))
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                RecordWriter(file).write(event.SerializeToString())
        except OSError as error:
            raise create_write_error(self._path, error) from None
