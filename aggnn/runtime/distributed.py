"""Collectives over the processes of `torchrun` or `accelerate launch`. Without a launcher, the world size is 1."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from aggnn.runtime.device_config import DeviceConfig


@contextmanager
def join_process_group(device_config: DeviceConfig) -> Iterator[None]:
    """Select the device of `device_config`, and initialize the process group for the duration of the block."""
    if device_config.device.type == "cuda":
        torch.cuda.set_device(device_config.device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    from accelerate import PartialState

    # The timeout lets a host whose feature cache is ready wait for one that is still building it.
    state = PartialState(cpu=device_config.device.type == "cpu", timeout=timedelta(hours=6))
    logger = logging.getLogger("aggnn")
    if get_rank():  # the other ranks log only errors
        logger.setLevel(logging.ERROR)
    yield
    wait_for_all_ranks()
    state.destroy_process_group()


def get_world_size() -> int:
    """Return the number of processes, which is 1 without a process group."""
    return dist.get_world_size() if dist.is_initialized() else 1


def get_rank() -> int:
    """Return the rank of this process, which is 0 without a process group."""
    return dist.get_rank() if dist.is_initialized() else 0


def get_local_rank_and_size() -> tuple[int, int]:
    """Return the rank of this process on its host, and the number of processes on that host."""
    if get_world_size() == 1:
        return 0, 1
    return int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def wait_for_all_ranks() -> None:
    """Block until every process has called this function."""
    if get_world_size() > 1:
        dist.barrier()


def gather_items[T](items: list[T]) -> list[T]:
    """Return the concatenation of every process's `items`, in rank order."""
    if get_world_size() == 1:
        return items
    gathered: list[Any] = [None] * get_world_size()
    dist.all_gather_object(gathered, items)
    return [item for part in gathered for item in part]


def is_set_on_any_rank(flag: bool, device: torch.device) -> bool:
    """Return whether `flag` is true in any process. The all-reduce runs on `device`."""
    if get_world_size() == 1:
        return flag
    flag_count = torch.tensor(int(flag), device=device)
    dist.all_reduce(flag_count)
    return bool(flag_count)
