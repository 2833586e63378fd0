"""Convolutions, pooling and batch norm under fuse."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import add2
from outsiders import in_a_thread
from reduction_support import assert_as_eager, outcome
from support import (
    as_eager,
    assert_same,
    gpu_kernels,
    kernels_run,
    label,
    operators_run,
    random,
    recording_everything,
    taking,
)

pytestmark = pytest.mark.filterwarnings("error:add2")


@pytest.fixture
def any_size(device):
    with recording_everything(inexact=device == "cpu"), taking(device), torch.no_grad():
        yield


def integers(shape, device, dtype=torch.bfloat16):
    return torch.randint(-3, 4, shape, device=device).to(dtype)


def is_transposed(function, *inputs):
    """Whether a copy of the convolution's joined the work before it or after it."""
    return "clone" in assert_as_eager(function, inputs)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=label)
@pytest.mark.parametrize(
    ("shape", "filters", "options"),
    [
        ((48, 64, 56, 56), (64, 64, 3, 3), {"padding": 1}),
        ((48, 256, 28, 28), (512, 256, 1, 1), {"stride": 2}),
        ((12, 72, 101, 99), (40, 72, 5, 3), {"dilation": 2, "stride": (1, 2)}),
        ((1, 96, 5, 128, 140), (96, 96, 3, 3, 3), {}),
        ((64, 3, 224, 224), (64, 3, 3, 3), {"padding": 1}),
        ((64, 3, 224, 224), (96, 3, 4, 4), {"stride": 4}),
    ],
)
def test_a_convolution_has_eagers_bits_in_whichever_layout(shape, filters, options, dtype):
    convolve = F.conv2d if len(shape) == 4 else F.conv3d
    x, w, b = (random(x, dtype, "cuda") for x in (shape, filters, filters[:1]))
    x[0, 0, 0], x[-1, 1, -1] = torch.inf, torch.nan
    taken = is_transposed(lambda x, w, b: convolve(x.relu(), w, b, **options) * 2, x, w, b)
    if torch.cuda.get_device_capability() == (9, 0):
        assert taken == (filters[1] > 3)  # With three channels, the other layout has another order.
    elif not taken:
        pytest.skip("this GPU's cuDNN adds in another order with the channels last")


@pytest.mark.cuda
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.conv2d(x.float() * 2, w.float()) * 2,
        lambda x, w: F.conv2d(x[:16] * 2, w) * 2,
        lambda x, w: F.conv2d(x * 2, w[..., :1, :1].contiguous()) * 2,
        lambda x, w: F.conv2d(x * 2, w[:, :32].contiguous(), groups=2) * 2,
        lambda x, w: F.conv_transpose2d(x * 2, w) * 2,
        lambda x, w: F.conv2d(x.view(-1)[8 : 8 + x[1:].numel()].view_as(x[1:]), w) * 2,
    ],
    ids=["float32", "small", "product", "groups", "transposed", "misaligned"],
)
def test_other_convolutions_keep_their_layout(function):
    x, w = (random(x, torch.bfloat16, "cuda") for x in ((48, 64, 56, 56), (64, 64, 3, 3)))
    assert not is_transposed(function, x, w)


@pytest.mark.cuda
@pytest.mark.parametrize("frozen", [None, 0, 1])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=label)
def test_the_gradients_of_a_convolution_run_with_the_channels_last_too(frozen, dtype):
    def function(x, w, b):
        return F.conv2d(F.silu(x), w, b, padding=1).tanh()

    shapes = (16, 128, 64, 64), (128, 128, 3, 3), (128,)
    inputs = [random(x, dtype, "cuda").requires_grad_(i != frozen) for i, x in enumerate(shapes)]
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert is_transposed(function, *inputs)
        kernels = gpu_kernels(lambda: outcome(add2.fuse(function), inputs))
    if torch.cuda.get_device_capability() == (9, 0):
        assert not [name for name in kernels if "nchwToNhwc" in name]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_residual_is_stored_once_and_keeps_eagers_strides(mode, device, any_size):
    def block(x, y, w):
        skip = x.flip(0) + y.flip(0)
        inner = F.max_pool2d(F.conv2d(skip, w, padding=1).sign(), 3, 1, 1)
        return F.conv2d(inner, w[..., :1, :1].contiguous()) * F.conv2d(skip, w, padding=1) + skip

    x, y, w = (integers(x, device) for x in [(4, 64, 24, 24)] * 2 + [(64, 64, 3, 3)])
    with mode():
        if not is_transposed(block, x, y, w) and device == "cpu":
            pytest.skip("this CPU's library adds in another order with the channels last")
        kernels = add2._C.fuse_log(lambda: add2.fuse(block)(x, y, w)).kernels
    assert (kernels[0].operators, kernels[0].outputs) == (["add", "clone"], 1)
    assert len(kernels) == 3


@pytest.mark.cuda
def test_a_later_write_to_a_bias_changes_no_gradient():
    def program(fuse):
        norm = nn.BatchNorm2d(32).eval().to("cuda", torch.bfloat16).requires_grad_(False)
        x = torch.randn(9, 32, 128, 128, device="cuda").bfloat16()
        w = torch.ones(128, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        result = fuse(lambda: norm(x) * w)().sum()
        norm.bias.add_(1)
        return torch.autograd.grad(result, w)

    as_eager(program)


@pytest.mark.cuda
def test_each_thread_checks_its_own_convolutions():
    """With `benchmark`, each thread picks its own kernels, though it may reuse another's id."""

    def convolutions():
        ran = operators_run(lambda: assert_same(add2.fuse(function)(), function()))
        return ran.count("aten::cudnn_convolution")

    def function():
        return F.conv2d(x * 2, w, padding=1) * 2

    x, w = (random(x, torch.bfloat16, "cuda") for x in ((48, 64, 56, 56), (64, 64, 3, 3)))
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for _ in range(3):
            assert in_a_thread(lambda: (convolutions(), convolutions())) == (4, 2)


def test_a_wrong_convolution_is_torchs_error(device, any_size):
    x, w = integers((2, 16, 4, 4), device), integers((8, 16, 5, 5), device)
    with pytest.raises(RuntimeError, match="Kernel size can't be greater"):
        add2.fuse(lambda: F.conv2d(x * 2, w))()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=label)
@pytest.mark.parametrize(
    ("width", "options", "is_fused"),
    [
        (32, {"kernel_size": 2}, True),
        (32, {"kernel_size": (2, 2), "stride": 2, "ceil_mode": True}, True),
        (33, {"kernel_size": 2}, False),
        (32, {"kernel_size": 2, "stride": 1}, False),
        (32, {"kernel_size": 2, "padding": 1}, False),
        (32, {"kernel_size": 3, "stride": 2}, False),
    ],
)
def test_max_pool(width, options, is_fused, dtype, device, any_size):
    x = random((3, 5, 24, width), dtype, device, special=True)
    x[0] = x[0].sign() * 0  # Zeros of either sign.
    names = assert_as_eager(lambda x: -F.max_pool2d(x * 2, **options), [x])
    assert ("where" in names) == is_fused


@pytest.mark.parametrize(
    "layer", [F.conv2d, lambda x, _: F.max_pool2d(x, 3, 1, 1)], ids=["convolution", "max pool"]
)
def test_an_image_of_one_pixel_is_in_both_formats(layer, device, any_size):
    x = integers((4, 32, 1, 2), device).contiguous(memory_format=torch.channels_last)
    weight = integers((16, 32, 1, 1), device)
    as_eager(lambda fuse: fuse(lambda: layer(x.contiguous()[..., :1].contiguous(), weight))())


@pytest.mark.cuda
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=label)
def test_a_convolutions_bias_and_batch_norm_join_what_follows(layout):
    def function(x):
        return F.gelu(convolution(x)), norm(x).relu_(), convolution(x).relu_()

    convolution, norm = torch.nn.Conv2d(32, 32, 1), torch.nn.BatchNorm2d(32).eval()
    for values in (*norm.parameters(), norm.running_mean, norm.running_var):
        torch.nn.init.uniform_(values, 0.1, 2)
    torch.nn.ModuleList([convolution, norm]).to("cuda", torch.bfloat16)
    x = torch.randn(9, 32, 128, 128, device="cuda").to(torch.bfloat16, memory_format=layout)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        for needs_grad in (False, True):
            names = assert_as_eager(function, [x.requires_grad_(needs_grad)])
            assert {"add_", "gelu", "relu_"} <= names
            is_cudnns = "aten::cudnn_batch_norm" in operators_run(lambda: norm(x))
            assert ("native_batch_norm" in names) != is_cudnns


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2"])
@pytest.mark.parametrize("autocasts", [False, True])
@torch.no_grad()
def test_a_whole_network(name, autocasts):
    model = pytest.importorskip("torchvision").models.get_model(name).cuda().eval()
    x = torch.randn(64, 3, 224, 224, device="cuda")
    if not autocasts:
        model, x = model.bfloat16(), x.bfloat16()
    for norm in (x for x in model.modules() if isinstance(x, nn.BatchNorm2d)):
        norm.running_var.uniform_(0.2, 1)
    with torch.autocast("cuda", enabled=autocasts):
        expected = model(x)
        for _ in range(2):
            assert_same(add2.fuse(model)(x), expected)
    assert kernels_run(lambda: model.bfloat16()(x.bfloat16())) >= 8  # One for each residual sum.
