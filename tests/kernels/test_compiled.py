"""Resources and instructions of the kernels as compiled for real GPUs, and launch counts. No kernel runs."""

import re
from functools import partial

import pytest
import torch

pytest.importorskip("triton")

from bench import workloads
from bench.counts import count_resources
from bench.dry_run import RecordingBackend, compile_launch, enter_dry_run, get_resources
from bench.workloads import Case, build_workload

# sm_80 takes the tiles of sm_86, and has more shared memory.
SHARED_MEMORY = {(8, 6): 99 * 1024, (9, 0): 227 * 1024}
MATMUL_KERNELS = r"node_mix|class_mix|factored_cell|matmul|reduce_gradients"
SMALL_KERNELS = r"(softmax_fwd|softmax_bwd|pad_mixes)_kernel"  # they touch n x n or C x C values


def record_launches(backend, shape, dtype, jobs, hidden=512):
    with enter_dry_run(backend):
        for operator, *approximations in jobs:
            build_workload(
                Case(operator, shape, dtype, True, hidden=hidden), "triton", torch.device("meta"), *approximations
            ).run_passes(True)
    return backend.launches


def compile_kernels(capability, dtype, jobs, hidden=512, prefix=""):
    backend = RecordingBackend(capability)
    selected = [
        x for x in record_launches(backend, "8x25", dtype, jobs, hidden) if x.kernel.__name__.startswith(prefix)
    ]
    kernels = (compile_launch(launch, capability) for launch in selected)
    return list({kernel.hash: kernel for kernel in kernels}.values())


def assert_fit(kernels, capability):
    used = [(kernel.name, get_resources(kernel)) for kernel in kernels]
    assert used
    assert [(name, x) for name, x in used if x.spilled_bytes or x.shared_bytes > SHARED_MEMORY[capability]] == []


ALL_JOBS = [("step", None), ("encoder", None), ("encoder", 16), ("head", None)]


@pytest.mark.parametrize("capability", SHARED_MEMORY, ids=str)
def test_bf16_kernels_fit_and_use_tensor_cores_and_vector_loads(capability):
    kernels = compile_kernels(capability, "bfloat16", ALL_JOBS)
    kernels += compile_kernels(capability, "bfloat16", [("encoder", 32)], prefix="factored_cell")
    assert_fit(kernels, capability)
    for kernel in kernels:
        ptx = kernel.asm["ptx"]
        assert ("mma." in ptx) == bool(re.match(MATMUL_KERNELS, kernel.name)), kernel.name
        assert re.fullmatch(SMALL_KERNELS, kernel.name) or re.search(r"ld\.global\.v4|cp\.async\.cg", ptx), kernel.name
        assert not re.search(r"\b(atom|red)\.", ptx), kernel.name


@pytest.mark.parametrize("capability", SHARED_MEMORY, ids=str)
def test_fast_preset_kernels_fit(capability):
    """Only the factored cell's resources depend on the subnodes."""
    assert_fit(compile_kernels(capability, "bfloat16", [("encoder", 16, 32)], 128, "factored_cell"), capability)


def test_fp16_fits():
    """It has the tiles of bf16. The factored cell is the kernel that is short of registers."""
    assert_fit(compile_kernels((9, 0), "float16", [("encoder", 16)], prefix="factored_cell"), (9, 0))


@pytest.mark.parametrize(
    "precision, jobs", [("ieee", [("encoder", 16)]), ("tf32", [("step", None)])], ids=["exact", "tf32"]
)
def test_fp32_fits_and_splits_its_operands_unless_torch_allows_tf32(precision, jobs, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = precision
    kernels = compile_kernels((8, 6), "float32", jobs)
    assert_fit(kernels, (8, 6))
    for kernel in kernels:
        assert ("mma." in kernel.asm["ptx"]) == bool(re.match(MATMUL_KERNELS, kernel.name))
        assert ("tf32x3" in kernel.asm["ttir"]) == (precision == "ieee" and "mma." in kernel.asm["ptx"])
        assert "tanh.approx" not in kernel.asm["ptx"]


def test_batch_size_causes_no_recompilation(monkeypatch):
    def get_kernel_hashes(sizes):
        monkeypatch.setitem(workloads.SHAPES, "trial", sizes)
        launches = record_launches(
            RecordingBackend((9, 0)), "trial", "bfloat16", ALL_JOBS[:3] + ALL_JOBS[3:] * (sum(sizes) < 99)
        )
        return {compile_launch(launch, (9, 0)).hash for launch in launches}

    first = get_kernel_hashes((25, 25))
    for sizes in (1,), (16,), (3, 0, 4), (2,) * 16, (256, 255), (256,) * 8:
        assert get_kernel_hashes(sizes) <= first, sizes


@pytest.mark.parametrize(
    "operator, rank, forward, training", [("step", None, 7, 18), ("encoder", None, 21, 45), ("encoder", 16, 16, 30)]
)
def test_launch_count_is_bounded(operator, rank, forward, training):
    for shape in "1x12", "8x25":
        assert count_resources(Case(operator, shape, "bfloat16", False), "triton", rank).launches <= forward
        assert count_resources(Case(operator, shape, "bfloat16", True), "triton", rank).launches <= training


@pytest.mark.parametrize(
    "implementation, rank, low, high", [("eager", None, 11, 14), ("triton", None, 2, 4), ("triton", 16, 1, 3)]
)
def test_peak_memory_of_training_on_8_images_of_256_proposals(implementation, rank, low, high):
    assert (
        low < count_resources(Case("encoder", "8x256", "bfloat16", True), implementation, rank).peak_bytes / 1e9 < high
    )


def test_pair_head_uses_a_tenth_of_eager_memory():
    case = Case("head", "1x64", "bfloat16", False)
    assert 0 < count_resources(case, "triton").peak_bytes < count_resources(case, "eager").peak_bytes / 10
