"""Create a virtual environment with a specific version of Python, from any other version.

An installed interpreter of that version is used if there is one. Otherwise py-rattler downloads conda-forge's build
into the environment's own directory, so that deleting the environment removes it too.
"""

import argparse
import asyncio
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

RATTLER_REQUIREMENT = "py-rattler>=0.30.2,<0.31"
# Debian's interpreters lack ensurepip, which venv needs, unless a separate package is installed.
VERSION_PROBE = "import ensurepip, sys; print(*sys.version_info[:2], sep='.')"


def get_python_version(executable: str | Path) -> str | None:
    """Return the major.minor version of executable, or None if it does not run or cannot create an environment."""
    try:
        return subprocess.check_output([executable, "-c", VERSION_PROBE], stderr=subprocess.DEVNULL, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


async def install_conda_python(version: str, prefix: Path, cache_directory: str) -> None:
    """Install conda-forge's Python into prefix. This runs in the temporary environment of download_python."""
    import rattler

    specs = [f"python={version}", "python-gil"]
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, cache_dir=Path(cache_directory))


def download_python(version: str, prefix: Path) -> Path:
    """Download Python into prefix, and return the path of its executable."""
    print(f"Python {version} is not installed: downloading it from conda-forge into {prefix}", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        venv.create(directory, symlinks=True, with_pip=True)
        python = Path(directory, "bin", "python")
        subprocess.run([python, "-m", "pip", "install", "--quiet", RATTLER_REQUIREMENT], check=True)
        subprocess.run([python, __file__, version, prefix, "--download-with-cache", f"{directory}/cache"], check=True)
    return prefix / "bin" / f"python{version}"


def create_venv(version: str, directory: Path) -> None:
    """Create an environment with pip in directory, unless it already holds one with that version of Python."""
    existing_version = get_python_version(directory / "bin" / "python")
    if existing_version not in (None, version):
        sys.exit(f"error: {directory} has Python {existing_version}, expected {version}; delete it and try again")
    if existing_version and (directory / "bin" / "pip").exists():
        return
    candidates = (name for name in (sys.executable, f"python{version}") if get_python_version(name) == version)
    python = next(candidates, None) or download_python(version, directory / "interpreter")
    subprocess.run([python, "-m", "venv", directory], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", help="major.minor, such as 3.14")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--download-with-cache", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.download_with_cache:
        try:
            asyncio.run(install_conda_python(arguments.version, arguments.directory, arguments.download_with_cache))
        except Exception as error:  # py-rattler's errors have no common base class
            sys.exit(f"{type(error).__name__}: {error}")
        return
    try:
        create_venv(arguments.version, arguments.directory.absolute())
    except subprocess.CalledProcessError:
        sys.exit(
            f"error: cannot set up Python {arguments.version} (see above); check the connection, "
            f"or put python{arguments.version} on PATH"
        )


if __name__ == "__main__":
    main()
