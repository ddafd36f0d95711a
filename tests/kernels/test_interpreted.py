"""The Triton kernels' results without a GPU. The interpreter must be chosen before Triton is imported."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

# fp16 differs from fp32 in its tiles and its roundings, not in how it treats odd batches. Chunking and the choice of
# subnodes lie above the kernels, and the other backends test them.
SELECTIONS = {
    "float32": "not (primitive or without_gradients or one_output or chunked_step or too_large or subnodes or ragged "
    "or 151 or (full and not pairwise))",
    "float16": "Variants or primitive or ragged or 151 or with_fp32",
}


@pytest.mark.parametrize("dtype", SELECTIONS)
def test_the_contract_in_the_interpreter(dtype):
    selection = f"triton-cpu-{dtype} and ({SELECTIONS[dtype]})"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/ops/test_contract.py", "-k", selection]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    run = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr  # selecting no test is a failure too
