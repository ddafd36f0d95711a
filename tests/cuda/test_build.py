"""Tests of setup.py on copies of the source, and of the machine code in the wheel that it builds."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import zipfile
from importlib.metadata import requires
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from setuptools.errors import OptionError

from aggnn.ops.backends.base import BackendUnavailableError
from aggnn.ops.backends.cuda import LIBRARY_PATH, CudaBackend
from tests.cuda.host_build import ROOT

SETUP = runpy.run_path(str(ROOT / "setup.py"))
LIBRARY = f"aggnn/ops/backends/{LIBRARY_PATH.name}"
CPU_LIBRARIES = {library.name.replace(".", "/") + ".so" for library in SETUP["get_cpu_extensions"]()}
BUILD_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "TORCH_CUDA_ARCH_LIST", "AGGNN_SKIP_CUDA")

ECHO_ARGUMENTS_SCRIPT = 'for last; do :; done; echo "$@" > "$last"'


def copy_source(directory):
    directory.mkdir()
    for name in "setup.py", "pyproject.toml", "MANIFEST.in", "README.md":
        shutil.copy(ROOT / name, directory)
    for name in "aggnn", "kernels", "csrc":
        shutil.copytree(
            ROOT / name, directory / name, symlinks=True, ignore=shutil.ignore_patterns("*.so", "__pycache__")
        )
    return directory


def build_distribution(source, kind, prelude="pass", **variables):
    """Call the build backend as pip does, without torch. Return the completed process and the artifact, or None."""
    variables = {"CXX": "no-such-compiler"} | variables
    imports = "import shutil, sys; sys.modules['torch'] = None; import setuptools.build_meta as b"
    script = f"{imports}; {prelude}; b.build_{kind}('dist')"
    environment = {name: value for name, value in os.environ.items() if name not in BUILD_VARIABLES} | variables
    result = subprocess.run([sys.executable, "-c", script], cwd=source, env=environment, capture_output=True, text=True)
    return result, next(source.glob("dist/*"), None)


def write_mock_toolkit(directory, script):
    """Create a toolkit in `directory` whose nvcc runs the shell `script`, and return its CUDA_HOME."""
    nvcc = directory / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(f"#!/bin/sh\n{script}\n")
    nvcc.chmod(0o755)
    return str(directory)


@pytest.fixture
def source(tmp_path):
    return copy_source(tmp_path / "source")


@pytest.mark.parametrize(
    "arch_list, codes",
    [
        ("7.5;8.0;9.0+PTX", "sm_75 sm_80 compute_90 sm_90"),
        ("7.5+PTX", "compute_75 sm_75"),
        ("8.6 7.5, 8.6;", "sm_75 sm_86"),
        ("Turing;Ampere+Tegra", "compute_75 sm_75 sm_87"),
        ("9.0a 12.0", "sm_120 sm_90a"),
        ("6.1;7.0+PTX;Pascal;8.9", "sm_89"),
        ("6.1", ""),
        ("native", "native"),
    ],
)
def test_architecture_list_is_parsed(arch_list, codes):
    assert [flag.rpartition("=")[2] for flag in SETUP["get_architecture_flags"](arch_list)] == codes.split()


@pytest.mark.parametrize("arch_list", ["75", "sm_75", "7.5+ptx", "7.5;Tesla"])
def test_invalid_architecture_is_rejected(arch_list):
    with pytest.raises(OptionError, match=r"TORCH_CUDA_ARCH_LIST: invalid architecture"):
        SETUP["get_architecture_flags"](arch_list)


def test_nvcc_search_order(tmp_path, monkeypatch):
    locations = "CUDA_HOME CUDA_PATH PATH site[1]/nvidia/cu13 usr/local/cuda usr/local/cuda-13.2 usr/local/cuda-12.8"
    compilers = [
        Path(write_mock_toolkit(tmp_path / name, ""), "bin", "nvcc") for name in [*locations.split(), "opt/cuda"]
    ]
    for name in "CUDA_HOME", "CUDA_PATH":
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("PATH", str(tmp_path / "PATH" / "bin"))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site[1]")])
    patterns = [f"{tmp_path}{pattern}" for pattern in SETUP["TOOLKIT_PATTERNS"]]
    monkeypatch.setitem(SETUP["find_nvcc"].__globals__, "TOOLKIT_PATTERNS", patterns)
    for expected in compilers:
        assert SETUP["find_nvcc"]() == str(expected)
        expected.unlink()
    assert SETUP["find_nvcc"]() is None


def test_nvcc_wheel_matches_torch_cuda_major_version():
    """Machine code and the static CUDA runtime run on every driver of their major version."""

    def get_major_versions(requirements):
        return re.findall(r"cuda-toolkit\[.*?\] *== *(\d+)\.", " ".join(requirements))

    if not (expected := get_major_versions(requires("torch"))):
        pytest.skip("this build of torch does not require cuda-toolkit")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert get_major_versions(project["build-system"]["requires"]) == expected


def test_nvcc_wheel_builds_default_architectures(source, tmp_path):
    write_mock_toolkit(tmp_path / "site/nvidia/cu13", ECHO_ARGUMENTS_SCRIPT)
    _, wheel = build_distribution(source, "wheel", PATH="", PYTHONPATH=str(tmp_path / "site"))
    arguments = zipfile.ZipFile(wheel).read(LIBRARY).decode()
    assert re.findall(r",code=(\w+)", arguments) == ["sm_75", "sm_80", "compute_90", "sm_90"]


def test_nvcc_wheel_failure_omits_cuda_backend(source, tmp_path):
    write_mock_toolkit(tmp_path / "site/nvidia/cu13", "echo unsupported GNU version >&2; exit 1")
    result, wheel = build_distribution(source, "wheel", PATH="", PYTHONPATH=str(tmp_path / "site"))
    assert LIBRARY not in zipfile.ZipFile(wheel).namelist() and "unsupported GNU version" in result.stderr


def test_python_3_15_is_rejected_with_cause_and_fix(monkeypatch):
    with (
        pytest.raises(SystemExit, match=r"requires Python 3\.14, .*h5py.*`make install`"),
        monkeypatch.context() as patch,
    ):
        patch.setattr(sys, "version_info", (3, 15, 0))
        runpy.run_path(str(ROOT / "setup.py"), run_name="__main__")


@pytest.mark.parametrize("is_skipped", [False, True], ids=["no nvcc", "AGGNN_SKIP_CUDA"])
def test_wheel_without_libraries_is_pure_python(source, tmp_path, is_skipped):
    no_programs = {"prelude": "shutil.which = lambda *_, **__: None"}
    variables = (
        {"CUDA_HOME": write_mock_toolkit(tmp_path, "exit 1"), "AGGNN_SKIP_CUDA": "1"} if is_skipped else no_programs
    )
    result, wheel = build_distribution(source, "wheel", **variables)
    assert wheel.name.endswith("-py3-none-any.whl")
    assert LIBRARY not in zipfile.ZipFile(wheel).namelist()
    assert "built without its cpu backend" in result.stdout + result.stderr
    assert is_skipped or "built without its cuda backend" in result.stdout + result.stderr


@pytest.mark.parametrize("kind", ["wheel", "editable"])
def test_cxx_failure_omits_cpu_backend(source, kind):
    result, wheel = build_distribution(source, kind, CXX="false", AGGNN_SKIP_CUDA="1")
    assert result.returncode == 0 and "C++17 and OpenMP" in result.stdout + result.stderr
    assert not CPU_LIBRARIES & set(zipfile.ZipFile(wheel).namelist()) and not list(source.glob("aggnn/**/*.so"))


def test_configured_nvcc_failure_fails_build(source, tmp_path):
    result, wheel = build_distribution(
        source, "wheel", CUDA_HOME=write_mock_toolkit(tmp_path, "echo compiler error >&2; exit 1")
    )
    assert result.returncode != 0 and wheel is None
    assert "compiler error" in result.stderr and "AGGNN_SKIP_CUDA=1" in result.stderr


def test_editable_install_builds_listed_architectures_in_place(source, tmp_path):
    result, _ = build_distribution(
        source, "editable", CUDA_HOME=write_mock_toolkit(tmp_path, ECHO_ARGUMENTS_SCRIPT), TORCH_CUDA_ARCH_LIST="8.6"
    )
    assert result.returncode == 0, result.stderr
    assert re.findall(r",code=(\w+)", (source / LIBRARY).read_text()) == ["sm_86"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Return a wheel built from the sdist, which checks that the sdist is complete.

    The install has already compiled everything, so nvcc targets only sm_75, and c++ only preprocesses.
    """
    if SETUP["find_nvcc"]() is None:
        pytest.skip("requires nvcc")
    directory = tmp_path_factory.mktemp("build")
    _, archive = build_distribution(copy_source(directory / "source"), "sdist")
    with tarfile.open(archive) as sources:
        sources.extractall(directory, filter="data")
    nvcc = Path(SETUP["find_default_nvcc"]() or SETUP["find_nvcc"]())  # the default without a toolkit
    variables = {"CUDA_HOME": str(nvcc.parents[1]), "TORCH_CUDA_ARCH_LIST": "7.5+PTX", "CXX": "c++ -E"}
    result, wheel = build_distribution(next(directory.glob("aggnn-*")), "wheel", **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return wheel


@pytest.fixture(scope="module")
def library(wheel):
    return Path(zipfile.ZipFile(wheel).extract(LIBRARY, wheel.parent))


@pytest.fixture(scope="module")
def cuobjdump(library):
    """Return a function that runs cuobjdump. Some toolkits lack it, but Triton bundles it together with nvdisasm."""
    triton = find_spec("triton")
    directories = [str(Path(triton.origin).with_name("backends") / "nvidia" / "bin")] if triton else []
    environment = os.environ | {"PATH": os.pathsep.join([os.environ["PATH"], *directories])}
    if not shutil.which("cuobjdump", path=environment["PATH"]):
        pytest.skip("requires cuobjdump")
    return lambda *options, path=library: subprocess.check_output(
        ["cuobjdump", *options, path], env=environment, text=True
    )


def test_wheel_contains_package_and_libraries(wheel):
    assert wheel.name.endswith(f"-py3-none-{re.sub('[-.]', '_', sysconfig.get_platform())}.whl")
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    source = wheel.parents[2] / "source"
    modules = {str(path.relative_to(source)) for path in source.glob("aggnn/**/*.py")}
    kernels = {f"aggnn/kernels/{path.name}" for path in source.glob("kernels/*.py")}
    data = {
        str(path.relative_to(source))
        for pattern in ("starter/*", "visualization/report.*")
        for path in source.glob(f"aggnn/{pattern}")
    }
    assert names == modules | kernels | data | CPU_LIBRARIES | {LIBRARY, "aggnn/py.typed"}


@pytest.mark.skipif(torch.cuda.is_available(), reason="requires a machine without a GPU")
def test_library_reports_reason_without_gpu(library):
    with pytest.raises(BackendUnavailableError, match=r"cannot run on cuda:0 \(.*(driver|device).*\): .*pip install"):
        CudaBackend(library, 0)


def test_library_contains_listed_architectures(cuobjdump):
    assert set(re.findall(r"sm_(\d+)\.cubin", cuobjdump("--list-elf"))) == {"75"}
    assert set(re.findall(r"sm_(\d+)\.ptx", cuobjdump("--list-ptx"))) == {"75"}


@pytest.mark.parametrize("installed", [False, True], ids=["sm_75", "installed architectures"])
def test_kernels_have_no_spills_or_static_shared_memory(cuobjdump, library, installed):
    """Static shared memory would escape the size checks of csrc/cuda/launch.cuh and of the emulation."""
    if installed and not LIBRARY_PATH.exists():
        pytest.skip("aggnn was installed without its cuda backend")
    listing = cuobjdump("-res-usage", path=LIBRARY_PATH if installed else library)
    usage = re.findall(r"Function (\w+):\s+REG:\d+ STACK:(\d+) SHARED:(\d+) LOCAL:(\d+)", listing)
    assert len(usage) > 33 * len(set(re.findall(r"arch = (sm_\w+)", listing))) > 0
    # From sm_90 on, the listing includes 1 KB of reserved shared memory per block.
    assert not [name for name, stack, shared, local in usage if int(stack) or int(local) or int(shared) > 1024]


def test_sm75_code_uses_tensor_cores_vector_loads_and_no_atomics(cuobjdump):
    listing = cuobjdump("--dump-sass", "--gpu-architecture", "sm_75")
    kernels = {part.split()[0]: part for part in listing.split("Function : ")[1:]}
    families = "class_mix_fwd", "node_mix_(fwd|bwd)", "attention_weights_bwd", "factored_cell_fwd", "factored_cell_bwd"
    for family in families:
        fp16_kernels = [code for name, code in kernels.items() if re.search(f"{family}_kernelI6__half", name)]
        assert fp16_kernels and all("HMMA.1688.F32" in code and "LDG.E.128" in code for code in fp16_kernels), family
    fp32_kernels = [
        code for name, code in kernels.items() if re.search("(mix|weights|logits)_(fwd|bwd)_kernelIf", name)
    ]
    assert fp32_kernels and not any("HMMA" in code for code in fp32_kernels)
    assert not re.search(r"\b(ATOM[GS]?|RED)\b", listing)
