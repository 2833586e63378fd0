"""What is particular to add: promotion, numbers, alpha, in-place calls and the tutorial's entry."""

import itertools
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
import torch
from torch import tensor as T

import add2
from support import DTYPES, FLOATS, assert_same, label, operators_run, random, same_bits


@pytest.mark.parametrize("first", DTYPES, ids=label)
def test_every_pair_of_dtypes(first, device):
    for second in DTYPES:
        a, b = random((67, 35), first, device, True), random((67, 35), second, device, True)
        for other in (b, b[0], b.T.contiguous().T):
            assert_same(add2.add(a, other), a + other)


def test_doubles_are_narrowed_as_this_torch_narrows_them(device):
    for dtype, tie in ((torch.float16, 2**-11), (torch.bfloat16, 2**-8)):
        near = [
            s * (1 + k * tie + e) for s in (1, -1) for k in (1, 3) for e in (0, 2**-30, -(2**-30))
        ]
        x = T([*near, 1e300, 1e-300, torch.inf, torch.nan] * 9, dtype=torch.float64, device=device)
        low = torch.zeros_like(x, dtype=dtype)
        expected = torch.add(x, torch.zeros_like(x), out=low.clone())
        assert_same(add2.add(x, torch.zeros_like(x), out=low.clone()), expected)
        assert_same(add2.add(low, x[1]), low + x[1])
        with add2.enabled(device):
            assert_same(torch.add(x, torch.zeros_like(x), out=low.clone()), expected)


def test_a_tensor_for_alpha(device):
    a, alpha = torch.ones(3, device=device), T(-0.5)
    assert add2.add(a, a, alpha=alpha).tolist() == [0.5] * 3
    add2.add_(a, a, alpha=alpha)
    add2.foreach_add_([a], [a], alpha=alpha)
    assert a.tolist() == [0.25] * 3


def test_overlaps_that_torch_does_not_see_get_its_result():
    def outcomes(add_, add):
        windows, shared, grown = torch.zeros(8), np.arange(40.0), torch.arange(9.0)
        add_(windows.unfold(0, 3, 1), torch.ones(6, 3))
        add_(torch.from_numpy(shared[2::2]), torch.from_numpy(shared[:-2:2]))
        add(grown[:-1:2], grown[:-1:2], out=grown[2:2])
        return windows.tolist(), shared.tolist(), grown.tolist()

    expected = outcomes(torch.Tensor.add_, torch.add)
    assert outcomes(add2.add_, add2.add) == expected
    assert outcomes(lambda a, b: add2.foreach_add_([a], [b]), add2.add) == expected
    with add2.enabled("cpu"):
        assert outcomes(torch.Tensor.add_, torch.add) == expected


def test_views_that_take_turns_do_not_overlap(device):
    x = torch.ones(6, 8, device=device)
    for a, b in (x.chunk(2, -1), (x[:, 1::2], x[:, ::2])):
        assert operators_run(partial(add2.add_, a, b)) == ["add2::add_"]


def test_every_half_and_bfloat16_value(device):
    patterns = torch.arange(-(2**15), 2**15, device=device).to(torch.int16)
    for dtype in (torch.float16, torch.bfloat16):
        x = patterns.view(dtype)
        for other in (x, x.flip(0), x.roll(1000), x.roll(3).float()):
            assert_same(add2.add(x, other), x + other)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32], ids=label)
def test_every_pointer_offset(dtype, device):
    n, offsets = (600_000 if device == "cuda" else 1025), range(16 // dtype.itemsize)
    a, b = random((n + 16,), dtype, device), random((n + 16,), dtype, device)
    for i, j, k in itertools.product(offsets, offsets, offsets[:: 1 + len(offsets) // 6]):
        frame = torch.full((n + 48,), 7, dtype=dtype, device=device)
        expected = frame.clone()
        expected[16 + k :][:n] = a[i:][:n] + b[j:][:n]
        add2.add(a[i:][:n], b[j:][:n], out=frame[16 + k :][:n])
        assert torch.equal(frame, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=label)
def test_cpu_outputs_that_outgrow_the_cache(dtype):
    n = 6_000_001
    a, b = random((n,), dtype), random((n,), torch.float16)
    frame = torch.full((n + 40,), 7, dtype=dtype)
    expected = frame.clone()
    expected[3:][:n] = a + b
    add2.add(a, b, out=frame[3:][:n])
    assert torch.equal(frame, expected)


def test_known_answers(device):
    with torch.device(device):
        assert add2.add(*torch.arange(8.0).view(2, 4).chunk(2, -1)).tolist() == [[2, 4], [10, 12]]
        assert add2.add(torch.empty(0, 3), torch.ones(3)).shape == (0, 3)
        assert add2.add_(T([256.0]), T([1.0], dtype=torch.bfloat16)).item() == 257
        a, b = T([-1.0, 1.0], dtype=torch.bfloat16).chunk(2)
        assert add2.add(a, b, alpha=1.001).item() == pytest.approx(0.00099945, abs=1e-8)
    assert_same(add2.add(1, 2.5), torch.add(1, 2.5))


@pytest.mark.parametrize("dtype", FLOATS, ids=label)
def test_alpha_and_numbers_are_one_fused_multiply_add(dtype, device):
    wide = torch.promote_types(dtype, torch.float32)
    a, b = random((500,), dtype, device), random((500,), dtype, device)
    alpha, number = (Fraction(T(x, dtype=wide).item()) for x in (0.3, 1.001))
    for other, values in ((b, b.tolist()), (1.001, [number] * 500)):
        exact = [Fraction(x) + alpha * Fraction(y) for x, y in zip(a.tolist(), values, strict=True)]
        expected = T([float(x) for x in exact], dtype=wide).to(device, dtype)
        assert_same(add2.add(a, other, alpha=0.3), expected)


@pytest.mark.parametrize(
    "number", [np.float32(1.5), np.float64(1.5), np.int16(3), np.complex128(2j)]
)
def test_numpy_numbers(number, device):
    a = random((5,), torch.complex64, device)
    assert_same(add2.add(a, number, alpha=number), torch.add(a, number, alpha=number))
    assert "aten::add" not in operators_run(lambda: add2.add(a, number))


@pytest.mark.parametrize(
    ("dtype", "alpha", "message"),
    [
        (torch.int32, 0.5, "alpha must not be a floating point"),
        (torch.float32, True, "Boolean alpha"),
        (torch.float32, 1j, "alpha must not be a complex"),
        (torch.int8, 1000, "`alpha`.*overflow"),
    ],
)
def test_bad_alpha(dtype, alpha, message, device):
    a = torch.ones(3, dtype=dtype, device=device)
    with pytest.raises(RuntimeError, match=message):
        add2.add_(a, a, alpha=alpha)
    assert (a == 1).all()


def test_in_place_errors_leave_the_input_alone(device):
    a = torch.arange(4, device=device).view(2, 2)
    for other, message in [
        (0.5, "can't be cast"),
        (a.T, "`other` overlaps `input`"),
        (a.new_ones(3, 2, 2), "broadcast shape"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            add2.add_(a, other)
    with pytest.raises(TypeError, match="`input` must be a Tensor"):
        add2.add_(1, a)
    assert a._version == 0
    assert add2.add_(a, a) is a
    assert (a.tolist(), a._version) == ([[0, 2], [4, 6]], 1)


def test_in_place_on_a_leaf_or_an_inference_tensor(device):
    leaf = torch.ones(3, device=device, requires_grad=True)
    with torch.inference_mode():
        frozen = torch.ones(3, device=device)
    for target, message in [
        (leaf, "leaf Variable"),
        (leaf[1:], "view of a leaf"),
        (frozen, "inference tensor"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            add2.add_(target, 1)
        assert (target == 1).all()


def test_in_place_bumps_the_version(device):
    y = torch.zeros(3, device=device, requires_grad=True).sigmoid()
    with torch.no_grad():
        add2.add_(y, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("dtypes", "alpha"),
    [
        ((torch.float64,) * 2, -0.5),
        ((torch.complex128, torch.float64), 2 - 1j),
        ((torch.complex128,) * 2, 1),
    ],
)
def test_gradients_in_place_through_a_view(dtypes, alpha, device):
    def update_a_column(a, b):
        a = a.clone()
        add2.add_(a[:, 1], b, alpha=alpha)
        return add2.add(b, a * a, alpha=alpha)

    operands = [
        random(shape, dtype, device).requires_grad_()
        for shape, dtype in zip([(3, 4), (1,)], dtypes, strict=True)
    ]
    assert torch.autograd.gradcheck(update_a_column, operands)
    assert torch.autograd.gradgradcheck(update_a_column, operands)


@pytest.mark.slow
def test_indices_past_32_bits(device):
    a = torch.ones(2**31 + 1, dtype=torch.int8, device=device)
    add2.add_(a, a)
    assert (a[-1], a.min(), a.max()) == (2, 2, 2)
    rows = a[1:].view(-1, 1024)
    add2.add_(rows, torch.arange(1024, device=device).to(torch.int8))
    assert torch.equal(rows[-1], rows[0]) and rows[-1, -1] == 1
    far_apart = a[:: 2**31]
    assert add2.add(far_apart, far_apart).tolist() == [4, 2]


@pytest.fixture(params=["function", "operator"])
def launch(request):
    return (
        add2.torch_launch_add2 if request.param == "function" else torch.ops.add2.torch_launch_add2
    )


@pytest.mark.parametrize("n", [0, 1, 1000, 1024])
def test_launch_writes_the_first_n(launch, n, device):
    for dtype in DTYPES:
        c, a, b = (random((32, 32), dtype, device) for _ in range(3))
        expected = torch.cat([(a + b).view(-1)[:n], c.view(-1)[n:]])
        assert launch(c, a, b, n) is None
        assert same_bits(c.view(-1), expected) and c._version == 1


def test_launch_checks_its_arguments(launch, device):
    c, a = torch.zeros(8, device=device), torch.ones(16, device=device)
    for arguments, message in [
        ((c, a, a, 9), "`n` is 9 but `c` has only 8"),
        ((c, a, a[:4], 8), "`b` has only 4"),
        ((c, a, a, -1), "`n` must not be negative"),
        ((c, a[::2], a, 8), "`a` must be contiguous"),
        ((c, a, a.double(), 8), "`b` has dtype Double"),
        ((c, a.to("meta"), a, 8), "`a` is on meta"),
        ((c[1:], c, a, 4), "`a` overlaps `c`"),
        ((c, a.clone().requires_grad_(), a, 8), "automatic differentiation"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            launch(*arguments)
    assert not c.any()


@pytest.mark.parametrize(("arguments", "name"), [(([1.0], 1), "b"), ((torch.ones(1), 1.0), "n")])
def test_launch_checks_its_types(arguments, name):
    with pytest.raises(TypeError, match=f"`{name}` must be"):
        add2.torch_launch_add2(torch.ones(1), torch.ones(1), *arguments)
