"""add on random shapes, strides, offsets and dtypes."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import add2
import fuzz
from support import DTYPES, ROOT, assert_same, random, run_python

shapes = st.lists(st.sampled_from([0, 1, 1, 2, 3, 4, 7, 16, 33]), max_size=4)


@st.composite
def inputs(draw, shape, device):
    """Any strides will do for an input: zero, equal, overlapping."""
    own = [draw(st.sampled_from([n, n, 1])) for n in shape[draw(st.integers(0, len(shape))) // 2 :]]
    order = draw(st.permutations(range(len(own))))
    dense = [
        math.prod(max(own[inner], 1) for inner in order[: order.index(d)]) for d in range(len(own))
    ]
    strides = [draw(st.sampled_from([step, step, 2 * step]) | st.integers(0, 40)) for step in dense]
    offset = draw(st.integers(0, 17))
    span = 1 + sum(max(n - 1, 0) * step for n, step in zip(own, strides, strict=True))
    memory = random((offset + span,), draw(st.sampled_from(DTYPES)), device, special=True)
    return memory.as_strided(own, strides, offset)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@given(shape=shapes, data=st.data())
def test_any_two_views(device, shape, data):
    a, b = (data.draw(inputs(shape, device)) for _ in range(2))
    assert_same(add2.add(a, b), a + b)


@pytest.mark.filterwarnings("ignore")
@given(rng=st.randoms(use_true_random=False))
def test_any_call_with_shrinking(device, rng):
    fuzz.check_case(rng, device)


def test_any_call(device):
    assert fuzz.fuzz(device, seed=1, cases=5000) > 2500


@pytest.mark.parametrize("capability", ["default", "avx2"])
@pytest.mark.slow
def test_narrower_instruction_sets(capability):
    if capability == "avx2" and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("needs AVX2")
    code = """
        import fuzz, torch, add2
        x = torch.linspace(-20, 20, 1001)
        torch.testing.assert_close(add2.sigmoid(x), x.sigmoid())
        print(add2._C.cpu_isa(), fuzz.fuzz("cpu", seed=2, cases=2000) > 1000)
    """
    output = run_python(code, cwd=ROOT / "tests", ATEN_CPU_CAPABILITY=capability)
    assert output.split() == ["baseline" if capability == "default" else "AVX2", "True"]
