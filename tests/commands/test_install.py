"""Tests of `make install` and scripts/create_venv.py, with mocks for the interpreters and the download."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from scripts import create_venv

ROOT = Path(__file__).parents[2]
OTHER_VERSION = "3.99"


def write_executable(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def write_mock_python(path, version):
    """Write an interpreter that reports version, and logs the arguments of `-m` to a file named `calls` beside it."""
    return write_executable(path, f'if [ "$1" = -c ]; then echo {version}; else echo "$@" > "{path.parent}/calls"; fi')


@pytest.fixture(autouse=True)
def download_directory(tmp_path, monkeypatch):
    directory = tmp_path / "download"
    monkeypatch.setattr(create_venv, "download_python", lambda v, _: write_mock_python(directory / "python", v))
    return directory


def test_package_requires_the_version_in_python_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    versions = SpecifierSet(project["requires-python"]).filter(f"3.{minor}" for minor in range(10, 20))
    assert list(versions) == [(ROOT / ".python-version").read_text().strip()]


def test_interpreter_on_path_is_used(tmp_path, monkeypatch, download_directory):
    write_mock_python(tmp_path / f"python{OTHER_VERSION}", OTHER_VERSION)
    monkeypatch.setenv("PATH", str(tmp_path))
    create_venv.create_venv(OTHER_VERSION, tmp_path / "env")
    assert (tmp_path / "calls").read_text() == f"-m venv {tmp_path / 'env'}\n" and not download_directory.exists()


@pytest.mark.parametrize("has_shim", [False, True], ids=["not on PATH", "pyenv shim without the version"])
def test_missing_interpreter_is_downloaded(tmp_path, monkeypatch, download_directory, has_shim):
    if has_shim:
        write_executable(tmp_path / f"python{OTHER_VERSION}", "exit 127")
    monkeypatch.setenv("PATH", str(tmp_path))
    create_venv.create_venv(OTHER_VERSION, tmp_path / "env")
    assert (download_directory / "calls").read_text() == f"-m venv {tmp_path / 'env'}\n"


@pytest.mark.parametrize("has_pip", [True, False], ids=["complete", "interrupted"])
def test_existing_environment_is_recreated_only_if_incomplete(tmp_path, download_directory, has_pip):
    write_mock_python(tmp_path / "bin" / "python", OTHER_VERSION)
    if has_pip:
        (tmp_path / "bin" / "pip").touch()
    create_venv.create_venv(OTHER_VERSION, tmp_path)
    assert download_directory.exists() != has_pip


def test_environment_of_another_version_is_rejected_and_not_deleted(tmp_path):
    python = write_mock_python(tmp_path / "bin" / "python", "3.11")
    with pytest.raises(SystemExit, match=r"has Python 3\.11, expected 3\.14; delete it"):
        create_venv.create_venv("3.14", tmp_path)
    assert python.exists()


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_install_works_where_pyenv_lacks_the_pinned_version(tmp_path):
    """pyenv's python3 then fails in any directory that has a .python-version."""
    clone = shutil.copytree(ROOT / "scripts", tmp_path / "a clone" / "scripts").parent
    for name in "Makefile", "pyproject.toml", "setup.py":
        shutil.copy(ROOT / name, clone)
    (clone / ".python-version").write_text(f"{OTHER_VERSION}\n")
    shim = write_executable(tmp_path / "python3", f'[ -e .python-version ] && exit 1; exec "{sys.executable}" "$@"')
    write_mock_python(clone / ".venv/bin/python", OTHER_VERSION)
    write_mock_python(clone / ".venv/bin/pip", "")
    subprocess.run(["make", "install", f"PYTHON={shim}"], cwd=clone, check=True)
    assert (clone / ".venv/bin/calls").read_text() == "install --editable .[dev]\n"


def test_manual_installs_label_studio_with_a_python_that_it_supports():
    """Label Studio 1.23 pins django-environ 0.10, which imports pkgutil.find_loader. Python 3.14 removed that."""
    manual = (ROOT / "docs/labeling.md").read_text()
    (minor,) = re.findall(r"scripts/create_venv\.py 3\.(\d+) studio && studio/bin/pip install label-studio", manual)
    assert 10 <= int(minor) < 14
