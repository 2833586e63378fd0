"""The planner, the CPU back end and the GPU's kernels on the CPU, under ASan and UBSan."""

import os
import shlex

import pytest

from support import ROOT, WITHOUT_INLINING, run

ROUTES = {
    "flat",
    "offset",
    "scattered",
    "scattered_tiny",
    "scattered_any_dtypes",
    "scattered_any_rank",
    "patches",
    "gapped",
    "broadcast",
    "tiled_packs",
    "tiled_elements",
    "skewed",
    "narrow_interleaved",
    "narrow_planar",
    "batched",
    *(f"strided_{access}" for access in ("aligned", "shifted", "splat", "gather", "number")),
}


def built(name, standard, folder):
    flags = "-Og -Wall -Werror -Wno-unknown-pragmas -ffp-contract=off -fno-strict-aliasing -pthread"
    sanitizers = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    flags += f" -std={standard} {sanitizers} {WITHOUT_INLINING}"
    compiler = shlex.split(f"{os.environ.get('CXX', 'c++')} {flags}")
    run(*compiler, f"-I{ROOT / 'include'}", ROOT / f"tests/native/{name}.cpp", "-o", folder / name)
    return folder / name


@pytest.mark.slow
def test_random_plans_under_sanitizers(tmp_path):
    said = run(built("sweep", "c++17", tmp_path), 1, 1500)
    assert {line.split()[0] for line in said.splitlines()} == ROUTES


@pytest.mark.slow
def test_the_row_kernels_add_in_torchs_order(tmp_path):
    compared, order_mattered = map(int, run(built("rows", "c++20", tmp_path)).split())
    assert order_mattered > compared / 2 > 50
