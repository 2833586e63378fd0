"""Batch norm in training has eager's results, gradients and running statistics."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import add2
from support import taking
from training_support import (
    BF16,
    FP16,
    FP32,
    assert_as_eager,
    assert_steps_as_eager,
    case_id,
    described,
    fused_operators,
    kernels_that_ran,
    laid_out,
    normal,
    spoil,
    taking_small_calls,
    with_gradients,
)

pytestmark = pytest.mark.filterwarnings("error:add2")

BOTH_PASSES = "native_batch_norm native_batch_norm_backward"
LAYOUTS = ["contiguous", "channels last"]


@pytest.fixture(autouse=True)
def _without_cudnn():
    """cuDNN would take float16 and float32, and only torch's own order can be followed."""
    with torch.backends.cudnn.flags(enabled=False):
        yield


def operands(shape, dtype, layout="contiguous", parameters=FP32, device="cuda"):
    """The input, weight, bias, running mean and running variance."""
    x = laid_out((torch.randn(shape, device=device) * 3 + 1).to(dtype), layout)
    weight, bias, mean, variance = (normal(shape[1], parameters, device) for _ in range(4))
    return [*(x.requires_grad_() for x in (x, weight, bias)), mean, variance.abs()]


def norm(x, weight, bias, mean, variance, momentum=0.1, eps=1e-5):
    return F.batch_norm(x, mean, variance, weight, bias, True, momentum, eps)


def with_relu(*inputs):
    return F.relu(norm(*inputs))


# A block is as wide as the least power of two, from 32 to 512, that covers an image. Its remaining
# threads take different samples.
@pytest.mark.cuda
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((17, 8, 4, 8), BF16),
        ((16, 8, 3, 11), FP32),
        ((64, 40, 7, 7), BF16),
        ((7, 6, 8, 8), FP16),
        ((5, 6, 5, 13), BF16),
        ((3, 6, 3, 43), FP32),
        ((3, 7, 16, 16), BF16),
        ((3, 7, 257), FP32),
        ((1, 3, 16, 32), FP32),
        ((2, 3, 19, 27), BF16),
        ((8, 64, 56, 56), BF16),
        ((2, 5, 6, 9, 31), FP16),
    ],
    ids=case_id,
)
def test_contiguous(shape, dtype):
    assert_as_eager(with_relu, operands(shape, dtype), BOTH_PASSES)


# A block has up to 32 channels, and a lane for every 16 rows. With 32 channels or more, blocks
# share a channel from 1793 rows on, and at 32,768 rows there are 128 of them, which is the most.
@pytest.mark.cuda
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((16, 64), FP32),
        ((17, 64), BF16),
        ((241, 40), FP16),
        ((7, 64, 16, 16), BF16),
        ((1, 64, 11, 163), FP32),
        ((8, 96, 14, 14), FP16),
        ((8, 32, 64, 64), BF16),
        ((3, 33, 99, 111), FP32),
        ((9, 31, 21, 19), BF16),
        ((5, 8, 61, 67), FP32),
        ((16, 2048, 7, 7), BF16),
    ],
    ids=case_id,
)
def test_channels_last(shape, dtype):
    assert_as_eager(with_relu, operands(shape, dtype, "channels last"), BOTH_PASSES)


@pytest.mark.cuda
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=case_id)
def test_special_values_with_parameters_in_the_inputs_dtype(dtype, layout):
    inputs = operands((8, 64, 16, 16), dtype, layout, parameters=dtype)
    spoil(inputs[0], 1)
    assert_as_eager(norm, [*inputs, 0.03, 1e-3], BOTH_PASSES)


@pytest.mark.cuda
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_residual_sum_and_the_activation_take_no_pass_of_their_own(layout):
    def function(skip, *inputs):
        output = norm(*inputs)
        output += skip
        return F.relu(output, inplace=True)

    inputs = operands((8, 64, 28, 28), BF16, layout)
    skip = normal(inputs[0].shape, BF16, layout=layout, grad=True)
    log = assert_as_eager(function, [skip, *inputs], f"{BOTH_PASSES} add relu threshold_backward")
    kernels = [{name.rstrip("_") for name in x.operators} for x in kernels_that_ran(log)]
    assert any({"native_batch_norm", "add", "relu"} <= x for x in kernels), described(log)


@pytest.mark.cuda
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("frozen", [(0,), (1, 2)], ids=["input", "parameters"])
def test_only_some_gradients_are_wanted(frozen, layout):
    inputs = operands((8, 64, 16, 16), BF16, layout)
    for i in frozen:
        inputs[i].requires_grad_(False)
    assert_as_eager(with_relu, inputs, "native_batch_norm")


@pytest.mark.cuda
@pytest.mark.parametrize("layouts", [LAYOUTS, LAYOUTS[::-1]], ids=LAYOUTS)
def test_a_gradient_in_the_other_layout(layouts):
    def like(output):
        return normal(output.shape, output.dtype, layout=layouts[1])

    assert_as_eager(norm, operands((8, 64, 16, 16), BF16, layouts[0]), "native_batch_norm", like)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((8, 16, 16, 16), "offset 1"),
        ((3000, 64), "offset 1"),
        ((8, 16, 16, 16), "padded 3"),
        ((8, 16, 16, 16), "transposed"),
        ((8, 16, 100), "channels last"),
        ((300, 16, 1, 1), "contiguous"),
        ((8, 1, 16, 16), "channels last"),
        ((2, 16), "contiguous"),
        ((2, 16, 6, 9, 31), "channels last"),
        ((5, 3, 61, 67), "channels last"),
    ],
    ids=case_id,
)
def test_unusual_layouts(shape, layout):
    """These may be left to torch. Some are both contiguous and channels last, and some neither."""
    assert_as_eager(with_relu, operands(shape, BF16, layout))


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"track_running_stats": False}, {"affine": False}], ids=str
)
def test_a_module_that_is_called_twice_and_then_evaluated(options, device):
    def function(x, module):
        first, second = module.train()(x), module(x * 2)
        return F.relu(first + second), module.eval()(x.detach()).detach()

    x = normal((8, 16, 16, 16), FP32 if device == "cpu" else BF16, device, grad=True)
    module = nn.BatchNorm2d(16, **options).to(device)
    assert_as_eager(function, [x, module], BOTH_PASSES if module.affine else "")


def test_running_statistics_are_updated_even_if_the_output_is_dropped(device):
    def function(x, weight, bias, mean, variance):
        before = mean * 2
        norm(x, weight, bias, mean, variance)
        return before, mean * 2, variance.sqrt()

    assert_as_eager(function, operands((8, 16, 16, 16), FP32, device=device))


def test_a_weight_of_the_wrong_size_raises_torchs_error(device):
    x, weight, *rest = operands((8, 16, 4, 4), FP32, device=device)
    with taking_small_calls(), pytest.raises(RuntimeError, match="should contain 16 elements"):
        add2.fuse(with_relu)(x, weight[:15], *rest)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [FP16, FP32], ids=case_id)
def test_what_torch_gives_to_cudnn_stays_cudnns(dtype):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        log = assert_as_eager(with_relu, operands((8, 64, 16, 16), dtype))
    assert not any("batch_norm" in x for x in fused_operators(log)), described(log)


@pytest.mark.cuda
@pytest.mark.parametrize("layout", LAYOUTS)
def test_enable(layout):
    inputs = operands((8, 64, 16, 16), BF16, layout)

    def program(_):
        return partial(with_gradients, norm, copy.deepcopy(inputs))

    assert_steps_as_eager(program, "cuda", context=partial(taking, "cuda", verify=True))
    assert add2.stats()["batch_norm"].taken >= 2, f"torch ran the calls:\n{add2.stats()}"


@pytest.mark.cuda
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_residual_block_under_autocast(layout):
    def function(x, block):
        with torch.autocast("cuda", BF16):
            return F.relu(block(x) + x)

    def convolution():
        return nn.Conv2d(32, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32)

    block = nn.Sequential(*convolution(), nn.ReLU(inplace=True), *convolution()).to("cuda")
    x = normal((8, 32, 28, 28), BF16, layout=layout, grad=True)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert_as_eager(function, [x, block], BOTH_PASSES)


@pytest.mark.cuda
def test_running_statistics_that_share_a_storage_with_the_weights():
    def function(x, state):
        return F.batch_norm(x, *state, training=True).relu_()

    assert_as_eager(function, [normal((8, 64, 32, 32), BF16), normal((4, 64), BF16).abs()])
