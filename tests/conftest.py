from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

# These take about a minute or more. They are scheduled first, so that short files balance the xdist workers.
SLOW_FILES = {
    "commands/test_commands.py",
    "commands/test_docs.py",
    "cpu/test_kernels.py",
    "cuda/test_build.py",
    "cuda/test_emulated.py",
    "export/test_onnx.py",
    "kernels/test_compiled.py",
    "kernels/test_interpreted.py",
    "training/test_scenes.py",
}


def pytest_collection_modifyitems(items):
    slow_paths = {Path(__file__).parent / name for name in SLOW_FILES}
    items.sort(key=lambda item: item.path not in slow_paths)


@pytest.fixture(scope="session")
def sample_directory():
    """The directory of real sample datasets, which are not part of the repository."""
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the sample data is absent")
    return directory


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """Point `AGGNN_CACHE` at a temporary directory, so that no test uses the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AGGNN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shapes_directory(tmp_path_factory):
    """A small synthetic shapes dataset in COCO format. Tests must copy it before modifying it."""
    from aggnn.data.shapes import write_shapes

    directory = tmp_path_factory.mktemp("shapes")
    write_shapes(directory, train=20, val=4, test=5)
    return directory


@pytest.fixture(scope="session")
def stored_run():
    """The directory of a trained run with a detector, in format 1."""
    return Path(__file__).parent / "commands" / "run_v1"


class CommandResult(NamedTuple):
    """The exit status, stdout and stderr of a command."""

    status: int
    out: str
    err: str

    def get_error_line(self):
        """Assert that the command failed with one error line, at the end of stderr, and return that line."""
        assert self.status not in (0, None)
        (line,) = [line for line in self.err.splitlines() if line.startswith("error: ")]
        assert self.err.splitlines()[-1] == line
        return line


@pytest.fixture
def aggnn_command(capfd):
    """A function that runs `aggnn ARGUMENTS...` in this process and returns a `CommandResult`."""
    from aggnn.cli import run_cli

    def run_command(*arguments):
        capfd.readouterr()
        return CommandResult(run_cli([str(argument) for argument in arguments]), *capfd.readouterr())

    return run_command


@pytest.fixture(scope="session")
def owl_directory(tmp_path_factory):
    """The directory of a tiny OWL-ViT detector with random weights."""
    from tests.model.tiny_owl import write_owl

    write_owl(directory := tmp_path_factory.mktemp("owl"))
    return directory


@pytest.fixture(scope="session")
def owl_run(owl_directory, shapes_directory, tmp_path_factory):
    """The directory of a run trained on `shapes_directory` with the detector in `owl_directory`."""
    import aggnn

    config = {"graph.profiles": True, "graph.shortcut": True, "graph.rank": 4}
    config |= {"graph.node_scale": 0.2, "graph.label_embedding": True, "graph.tail_boost": 0.01}
    directory = tmp_path_factory.mktemp("owl run")
    return aggnn.train(shapes_directory, directory, preset="tiny", detector=owl_directory, epochs=2, config=config)


@pytest.fixture(scope="session")
def starter():
    """The predictor of the bundled starter run. Skips the test if its detector cannot be downloaded."""
    import aggnn

    try:
        return aggnn.load("starter", "cpu")
    except aggnn.InputError as error:
        if "cannot download the detector" not in str(error) and "has no starter" not in str(error):
            raise
        pytest.skip(str(error))
