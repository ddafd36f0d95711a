"""Build csrc/ into shared libraries with a C interface, if compilers are available. pyproject.toml has the rest."""

import glob
import logging
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, OptionError

PACKAGE = "aggnn.ops.backends"
# The cpu backend is compiled once for each of these. At run time, torch's CPU capability selects one.
INSTRUCTION_SETS = {
    "avx512": ["-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq", "-mfma"],
    "avx2": ["-mavx2", "-mfma"],
    "baseline": [],
}
CPU_OPTIONS = shlex.split(
    "-shared -std=c++17 -O2 -fPIC -fopenmp -ffp-contract=fast -fno-strict-aliasing -fvisibility=hidden"
)
DEFAULT_ARCHITECTURES = "7.5;8.0;9.0+PTX"
MIN_CAPABILITY = (7, 5)
TOOLKIT_PATTERNS = ["/usr/local/cuda", "/usr/local/cuda-*", "/opt/cuda", "/usr/lib/cuda"]
# The names that torch accepts in TORCH_CUDA_ARCH_LIST, each as the architectures whose code runs on that family.
ARCHITECTURE_FAMILIES = {
    "Kepler": "3.5",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0",
    "Volta": "7.0",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
    "Blackwell+Tegra": "11.0",
}


def search_toolkits(directories: list[str]) -> str | None:
    """Return the nvcc of the first CUDA toolkit in directories that has one."""
    return shutil.which("nvcc", path=os.pathsep.join(os.path.join(path, "bin") for path in directories if path))


def find_configured_nvcc() -> str | None:
    """Return the nvcc that the user has selected with CUDA_HOME, CUDA_PATH or PATH."""
    return search_toolkits([os.environ.get(name, "") for name in ("CUDA_HOME", "CUDA_PATH")]) or shutil.which("nvcc")


def find_default_nvcc() -> str | None:
    """Return the nvcc of NVIDIA's wheel, which is a build requirement, or else of a toolkit in TOOLKIT_PATTERNS."""
    patterns = [os.path.join(glob.escape(path), "nvidia", "cu[0-9]*") for path in sys.path] + TOOLKIT_PATTERNS
    return search_toolkits([path for pattern in patterns for path in sorted(glob.glob(pattern), reverse=True)])


def find_nvcc() -> str | None:
    """Return the path of nvcc, or None if there is none."""
    return find_configured_nvcc() or find_default_nvcc()


def get_architecture_flags(arch_list: str) -> list[str]:
    """Return nvcc's flags for `arch_list`, in the format of TORCH_CUDA_ARCH_LIST. Skip those below MIN_CAPABILITY."""
    if arch_list == "native":
        return ["-arch=native"]
    flags = set()
    for name in re.findall(r"[^\s;,]+", arch_list):
        for entry in ARCHITECTURE_FAMILIES.get(name, name).split():
            match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry)
            if not match:
                raise OptionError(f"TORCH_CUDA_ARCH_LIST: invalid architecture {name!r}, expected e.g. '7.5;8.6+PTX'")
            major, minor, variant, ptx = match.groups()
            if (int(major), int(minor)) < MIN_CAPABILITY:
                logging.warning("TORCH_CUDA_ARCH_LIST: skipping %s, because the cuda backend requires >= 7.5", name)
                continue
            code = major + minor + variant
            flags.add(f"-gencode=arch=compute_{code},code=sm_{code}")
            if ptx:
                flags.add(f"-gencode=arch=compute_{code},code=compute_{code}")
    return sorted(flags)


def get_cpu_extensions() -> list[Extension]:
    """Return one extension per instruction set. They are optional, so a compiler error does not fail the install."""
    names = INSTRUCTION_SETS if platform.machine() == "x86_64" else ["baseline"]
    source = ["csrc/cpu/library.cpp"]
    return [
        Extension(f"{PACKAGE}.libaggnn_{name}", source, extra_compile_args=INSTRUCTION_SETS[name], optional=True)
        for name in names
    ]


def find_compiler() -> list[str]:
    """Return the C++ compiler's command, or [] if it is not installed."""
    command = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(command[0]):
        return command
    logging.warning("no C++ compiler in $CXX or on PATH: aggnn is built without its cpu backend")
    return []


def get_cuda_extensions() -> list[Extension]:
    """Return the CUDA extension in a list, or [] if it is disabled or cannot be built."""
    if os.environ.get("AGGNN_SKIP_CUDA") == "1":
        return []
    if find_nvcc() is None:
        logging.warning("no nvcc in $CUDA_HOME/bin, on PATH or in a wheel: aggnn is built without its cuda backend")
        return []
    flags = get_architecture_flags(os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip() or DEFAULT_ARCHITECTURES)
    # The default nvcc also runs on machines with no GPU, where a missing or unsupported g++ must not stop the install.
    optional = find_configured_nvcc() is None
    name, sources = f"{PACKAGE}.libaggnn_cuda", ["csrc/cuda/library.cu"]
    return [Extension(name, sources, extra_compile_args=flags, optional=optional)] if flags else []


class BuildLibrary(build_ext):
    """Compile each extension with one command into a shared library that does not link to Python."""

    def get_ext_filename(self, fullname: str) -> str:
        return fullname.replace(".", os.sep) + ".so"

    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        output.unlink(missing_ok=True)  # a failed build must not leave a stale library
        if ext.sources[0].endswith(".cu"):
            # Without --ftz, every exponential and reciprocal has extra instructions for subnormal numbers.
            options = ["--shared", "--std=c++17", "-O2", "--ftz=true", "--threads=0", "--compiler-options=-fPIC"]
            command = [find_nvcc(), *options]
            hint = (
                "set CUDA_HOME to CUDA 12 or later, add your GPU to TORCH_CUDA_ARCH_LIST, or set AGGNN_SKIP_CUDA=1 "
                "to install without it"
            )
        else:
            command, hint = [*find_compiler(), *CPU_OPTIONS], "set CXX to a compiler with C++17 and OpenMP"
        command += [*ext.extra_compile_args, *ext.sources, "-o", str(output)]
        logging.info(" ".join(command))
        if subprocess.run(command).returncode != 0:
            raise CompileError(f"{command[0]} failed to build {output.name} (see above): {hint}")


class BuildWheel(bdist_wheel):
    """Tag the wheel with its platform but no Python version or ABI, on which the libraries do not depend."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


if __name__ == "__main__":
    if sys.version_info >= (3, 15):  # pip's own check of requires-python names neither the cause nor the fix
        sys.exit(
            f"error: aggnn requires Python 3.14, got {platform.python_version()}, for which h5py and onnxruntime have "
            "no builds. Run `make install` in a clone: it creates .venv with Python 3.14, downloading that if needed."
        )
    libraries = (get_cpu_extensions() if find_compiler() else []) + get_cuda_extensions()
    setup(ext_modules=libraries, cmdclass={"build_ext": BuildLibrary, "bdist_wheel": BuildWheel})
