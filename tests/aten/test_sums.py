"""Sums over any axes have torch's order, in each of its regimes and on both sides of them."""

import pytest
import torch
from torch.nn import functional as F

from training_support import (
    BF16,
    DTYPES,
    FP16,
    FP32,
    assert_as_eager,
    cancelling,
    case_id,
    described,
    kernels_that_ran,
    normal,
    spoil,
)

pytestmark = pytest.mark.filterwarnings("error:add2")


def scaled_sum(x, axes):
    return (x * 0.75).sum(axes)


# Over rows, a thread takes 4, 2 or 1 columns, as the width allows. Threads share a column from 64
# rows on and blocks from 1021, where blocks are 32 x 4; narrower outputs have taller blocks. The
# number of blocks for a column is bounded by the rows, or by the size of the GPU.
OVER_ROWS = [
    ((8, 1024), BF16),
    ((8, 393_216), FP32),
    ((63, 1024), FP32),
    ((64, 1024), BF16),
    ((1020, 768), BF16),
    ((1021, 768), FP16),
    ((8192, 1024), BF16),
    ((8192, 4096), BF16),
    ((127, 130), BF16),
    ((128, 130), FP32),
    ((2040, 130), FP16),
    ((2041, 130), BF16),
    ((255, 257), FP32),
    ((256, 257), BF16),
    ((4080, 257), BF16),
    ((4081, 257), FP32),
    ((401_408, 96), BF16),
    ((70_001, 12), FP32),
    ((300, 50_257), BF16),
    ((1100, 8), FP16),
]


@pytest.mark.cuda
@pytest.mark.parametrize(("shape", "dtype"), OVER_ROWS, ids=case_id)
def test_a_stored_tensor_over_its_rows(shape, dtype):
    x = cancelling(shape, [0], dtype)
    assert_as_eager(lambda x: x.sum(0), [spoil(x, 1) if shape[1] > 8 else x], "sum")


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=case_id)
@pytest.mark.parametrize("layout", ["offset 1", "offset 2", "padded 1", "padded 2", "padded 4"])
def test_a_misaligned_or_padded_tensor_has_another_order_and_is_left_to_torch(layout, dtype):
    log = assert_as_eager(lambda x: x.sum(0), [cancelling((4100, 256), [0], dtype, layout=layout)])
    assert not log.kernels


# Along rows, the order depends on how many there are, up to 16. Blocks share a row from 130,561
# elements on. Each row of an odd length starts at another distance from an aligned address.
@pytest.mark.cuda
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 10_241), FP32),
        ((3, 50_257), BF16),
        ((7, 16_384), FP16),
        ((15, 32_001), FP32),
        ((130, 50_257), BF16),
        ((16, 130_560), BF16),
        ((16, 130_561), FP32),
        ((5, 1_000_003), BF16),
    ],
    ids=case_id,
)
def test_long_rows(shape, dtype):
    x = cancelling(shape, [1], dtype)
    assert_as_eager(scaled_sum, [spoil(x, 0) if shape[0] > 8 else x, 1], "sum")


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=case_id)
@pytest.mark.parametrize("size", [8, 127, 130_560, 130_561, 1_000_003, 2**24])
def test_all_elements(size, dtype):
    # One output is one chance to see a wrong order, so there are three draws.
    for _ in range(3):
        assert_as_eager(lambda x: (x * 0.75).sum(), [cancelling((size,), [0], dtype)], "sum")


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("shape", "axes", "layout", "dtype"),
    [
        ((8, 197, 384), (0, 1), "contiguous", BF16),
        ((8, 197, 384), (1,), "contiguous", BF16),
        ((5, 4100, 66), (1,), "contiguous", FP32),
        ((8, 197, 384), (0, 2), "contiguous", FP16),
        ((16, 24, 28, 28), (0, 2, 3), "contiguous", BF16),
        ((9, 33, 7, 7), (0, 2, 3), "contiguous", FP32),
        ((16, 24, 28, 28), (0, 2, 3), "channels last", BF16),
        ((16, 24, 28, 28), (2, 3), "channels last", FP32),
        ((16, 24, 28, 28), (1,), "contiguous", BF16),
        ((300, 1100), (1,), "transposed", BF16),
        ((1100, 300), (0,), "transposed", FP32),
    ],
    ids=case_id,
)
def test_any_axes(shape, axes, layout, dtype):
    assert_as_eager(scaled_sum, [cancelling(shape, axes, dtype, layout=layout), axes], "sum")


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("function", "fused"),
    [
        (lambda x: x.mean(0), "mean"),
        (lambda x: (x * 0.75).mean(), "mean"),
        (lambda x: x.sum(0, dtype=torch.float32), "sum"),
        (lambda x: x.float().sum(-2, keepdim=True), "sum"),
        (lambda x: x - x.mean(0, keepdim=True), "mean"),
        (lambda x: (x.sum(0), (x * x).sum(0), (x * 0.75).sum()), "sum"),
        (lambda x: (x * 0.75)[1:, 2:].sum(0), ""),
        (lambda x: (x * 0.75).view(30, 50, 12, 22).sum((1, 3)), ""),
        (lambda x: x.view(-1, 3).sum(0), ""),
        (lambda x: x[:1].expand(1500, -1).sum(0), ""),
    ],
    ids=[
        "mean",
        "mean of all",
        "dtype",
        "cast",
        "centred",
        "three",
        "slice",
        "alternating",
        "narrow",
        "expanded",
    ],
)
def test_spellings(function, fused):
    assert_as_eager(function, [cancelling((1500, 264), [0], BF16)], fused)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=case_id)
def test_a_bias_gradient_joins_the_gradient_of_its_activation(dtype):
    inputs = [normal((4, 513, 768), dtype), normal(768, dtype, grad=True)]
    log = assert_as_eager(lambda x, bias: F.gelu(x + bias), inputs, "gelu_backward sum")
    is_joined = any({"gelu_backward", "sum"} <= set(x.operators) for x in kernels_that_ran(log))
    assert is_joined, f"The sum has a pass of its own. {described(log)}"


@pytest.mark.parametrize("autocasts", [False, True])
def test_the_bias_gradients_of_linear_layers(autocasts, device):
    def function(x, network):
        with torch.autocast(device, BF16, enabled=autocasts):
            return network(x)

    layers = torch.nn.Linear(16, 96), torch.nn.ReLU(), torch.nn.Linear(96, 33)
    x = normal((3, 9 if device == "cpu" else 700, 16), FP32, device)
    assert_as_eager(function, [x, torch.nn.Sequential(*layers).to(device)], "sum")


@pytest.mark.cuda
def test_the_gradients_of_a_scale_and_a_shift_for_each_sample():
    inputs = [normal(x, BF16, grad=True) for x in ((4, 1100, 384), (4, 1, 384), (4, 1, 384))]
    assert_as_eager(lambda x, scale, shift: x * (1 + scale) + shift, inputs, "sum")


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=case_id)
def test_losses(dtype):
    def function(x, y, mask):
        return (x - y).pow(2).mean(), ((x - y).abs() * mask).sum() / mask.sum()

    x, y = normal((8, 4, 97, 99), dtype, grad=True), normal((8, 4, 97, 99), dtype)
    assert_as_eager(function, [x, y, y > 0], "mean sum")


@pytest.mark.parametrize("shape", [(0, 16), (16, 0), (1, 16), (7, 16), (64, 1)], ids=case_id)
def test_sums_of_few_terms_or_none(shape, device):
    x = normal(shape, FP32, device, grad=True)
    assert_as_eager(lambda x: (x.sum(0), (-x).mean(0), (-x).sum()), [x])


def test_sums_of_other_dtypes(device):
    def function(x):
        return (x > 0).sum(0), (x * 100).int().sum(), x.double().sum(0)

    assert_as_eager(function, [normal((1100, 40), FP32, device)])
