"""A seeded part of what fuzz_fuse.py draws."""

import pytest

from fuzz_fuse import fuzz_fuse


@pytest.mark.parametrize("cases", [range(8), pytest.param(range(8, 32), marks=pytest.mark.slow)])
def test_random_programs_through_generated_kernels(cases, device):
    counts = fuzz_fuse(device, seed=cases.start, cases=len(cases))
    assert counts["ran kernels"] >= len(cases) // 3


def test_random_programs_with_every_step_recorded():
    """This checks when work is deferred and run, for operators that only a GPU has kernels for."""
    counts = fuzz_fuse("cpu", seed=200, cases=1000, compiles=False)
    assert counts["planned kernels"] > counts["left to torch"]
