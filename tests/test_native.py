"""The planner, the CPU back end and the GPU routes' index arithmetic, under ASan and UBSan."""

import os
import shlex

import pytest

from support import ROOT, run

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


@pytest.mark.slow
def test_random_plans_under_sanitizers(tmp_path):
    flags = (
        "-std=c++17 -Og -Wall -Werror -Wno-unknown-pragmas -ffp-contract=off -fno-strict-aliasing"
    )
    sanitizers = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    compiler = shlex.split(f"{os.environ.get('CXX', 'c++')} {flags} {sanitizers}")
    run(
        *compiler,
        f"-I{ROOT / 'include'}",
        ROOT / "tests/native/sweep.cpp",
        "-o",
        tmp_path / "sweep",
    )
    taken = dict(line.split() for line in run(tmp_path / "sweep", 1, 2500).splitlines())
    assert set(taken) == ROUTES
