"""Compile CUDA sources for the host against the headers in emulation/, and run them in sanitized subprocesses."""

import os
import shutil
import subprocess
import sys
from enum import IntEnum
from pathlib import Path

ROOT = Path(__file__).parents[2]
EMULATION_DIRECTORY = Path(__file__).with_name("emulation")
LIBRARY_VARIABLE = "AGGNN_EMULATED_LIBRARY"

_COMPILE_COMMAND = [
    "g++",
    "-std=c++20",
    "-fPIC",
    "-fno-strict-aliasing",
    "-fcf-protection=none",
    f"-I{EMULATION_DIRECTORY}",
]
# AddressSanitizer does not support the fibers' stacks, so `bounds` checks the arrays on them.
_SANITIZER_OPTIONS = ["-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all", "--param=asan-stack=0"]


class ThreadOrder(IntEnum):
    """The order in which the emulation runs blocks, warps and lanes."""

    ASCENDING = 0
    DESCENDING = 1
    SHUFFLED = 2


def build_runtime(directory):
    runtime = directory / "runtime.o"
    subprocess.run([*_COMPILE_COMMAND, "-O3", "-c", EMULATION_DIRECTORY / "runtime.cpp", "-o", runtime], check=True)
    return runtime


def build_emulated(source, runtime, output, *options):
    subprocess.run(
        [*_COMPILE_COMMAND, *_SANITIZER_OPTIONS, "-O1", *options, runtime, "-x", "c++", source, "-o", output],
        check=True,
    )
    return output


def find_runtime_library(name):
    """Return the path of g++'s runtime library `name`, or None if it is not installed."""
    path = Path(subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip())
    return path if path.is_absolute() else None


def can_sanitize():
    return sys.platform == "linux" and bool(shutil.which("g++") and find_runtime_library("libasan.so"))


def run_sanitized_python(library, *arguments):
    """Run Python with `arguments` under AddressSanitizer, which requires libstdc++ to be loaded at startup."""
    environment = os.environ | {
        LIBRARY_VARIABLE: str(library),
        "LD_PRELOAD": f"{find_runtime_library('libasan.so')} {find_runtime_library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0:redzone=128:malloc_context_size=0",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    return subprocess.run([sys.executable, *arguments], env=environment, cwd=ROOT, capture_output=True, text=True)


def run_sanitized_pytest(library, *arguments):
    # pytest's default file-descriptor capture would discard the sanitizer's report.
    options = "-q", "--tb=short", "--capture=sys", "-p", "no:cacheprovider", "-p", "no:faulthandler"
    return run_sanitized_python(library, "-m", "pytest", *options, *arguments)
