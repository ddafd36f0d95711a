"""Collects the operator benchmarks' results, prints their table of speedups, and saves them with `--save`."""

import msgspec
import pytest
import torch

from aggnn.runtime.device_config import DeviceConfig
from bench.results import RESULTS_DIRECTORY, Run, describe_hardware

RESULTS_KEY = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--save", metavar="NAME", help="save the operator results as bench/saved/NAME.json")


@pytest.fixture
def results(request):
    return request.config.stash.setdefault(RESULTS_KEY, [])


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if not config.stash.get(RESULTS_KEY, None):
        return
    run = Run(
        describe_hardware(DeviceConfig.from_options().device), f"torch {torch.__version__}", config.stash[RESULTS_KEY]
    )
    terminalreporter.section(f"ratios on {run.hardware}")
    terminalreporter.write_line(run.format_table())
    if name := config.getoption("--save"):
        RESULTS_DIRECTORY.mkdir(exist_ok=True)
        (RESULTS_DIRECTORY / f"{name}.json").write_bytes(msgspec.json.encode(run) + b"\n")
