"""The gradients of a norm's input and weights come from one pass, with torch's bits."""

from functools import partial

import pytest
import torch

import add2
from reduction_support import NORMS, drawn
from support import assert_same, gpu_kernels, label, run_python, taking, warm_up

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:add2")]


def takes_one_pass(norm, x, w, b, grad):
    def gradients(function=norm):
        leaves = [each.detach().requires_grad_() for each in (x, w, b)]
        found = torch.autograd.grad(function(*leaves), leaves, grad, allow_unused=True)
        return [each for each in found if each is not None]

    expected = gradients()
    for function in (norm, add2.fuse(norm)):
        with taking("cuda", exclude=[] if function is norm else ["layer_norm", "rms_norm"]):
            for actual in warm_up(partial(gradients, function)):
                for pair in zip(actual, expected, strict=True):
                    assert_same(*pair)
    with taking("cuda"):
        return any("norm_gradients" in name for name in gpu_kernels(gradients))


# Few chains, to either side of their tiles; many, of one tile each or more; and wide rows.
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((256, 32), torch.float32),
        ((3, 87, 100), torch.bfloat16),
        ((1031, 768), torch.float16),
        ((65536, 96), torch.float32),
        ((65537, 96), torch.float32),
        ((349_505, 96), torch.bfloat16),
        ((66_001, 516), torch.float32),
        ((66_001, 2108), torch.bfloat16),
        ((66_001, 2112), torch.bfloat16),
        ((777, 4096), torch.float32),
        ((300, 10240), torch.bfloat16),
    ],
    ids=lambda x: label(x) if isinstance(x, torch.dtype) else str(x),
)
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_each_regime(name, shape, dtype):
    x, w, b, grad = drawn(shape, dtype)
    assert takes_one_pass(NORMS[name], x, w, b, grad)
    grad[..., 0], grad[..., 1] = -0.0, 1e-44 * -x[..., 1].sign()
    grad.view(-1)[2], grad.view(-1)[-1] = torch.inf, torch.nan
    assert takes_one_pass(NORMS[name], x, w, b, grad)


@pytest.mark.parametrize("name", NORMS)
def test_other_layouts(name):
    x, w, b, grad = drawn((4, 96, 96), torch.bfloat16)
    assert takes_one_pass(NORMS[name], x.mT, w, b, grad[:1].expand_as(grad))
    skewed = torch.cat((x.new_zeros(1), x.view(-1)))[1:].view_as(x)
    assert not takes_one_pass(NORMS[name], skewed, w, b, grad)
    assert not takes_one_pass(NORMS[name], *drawn((255, 96), torch.bfloat16))
    assert not takes_one_pass(NORMS[name], *drawn((300, 98), torch.bfloat16))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("Order<Sum, 32, 4, 4>", "Order<Sum, 32, 2, 4>"), ("paired_off(chain)", "backwards(chain)")],
)
def test_another_order_is_noticed(right, wrong, tmp_path):
    code = """
        import sys, pathlib, warnings, add2, torch
        header = pathlib.Path(add2.get_include(), "add2/device/norm_gradients.h").read_text()
        assert sys.argv[1] in header
        header = header.replace(*sys.argv[1:]).replace("#pragma once", "")
        header = "template <class S> S backwards(S* x) { for (int i = 30; i >= 0; --i) " \\
            "x[31].absorb(x[i]); return x[31]; }" + header
        real, line = add2._runtime.for_cuda, '#include "add2/device/reductions.h"'
        header += "using namespace add2; using namespace add2::cuda;"
        add2._runtime.for_cuda = lambda source, *rest: real(source.replace(line, header), *rest)
        norm = torch.nn.LayerNorm(512, device="cuda", dtype=torch.bfloat16)
        x = torch.randn(32_768, 512, device="cuda").bfloat16().requires_grad_()
        with add2.enabled(), warnings.catch_warnings(record=True) as heard:
            for _ in range(3):
                norm(x).backward(x.detach())
        print(*(x.message for x in heard))
    """
    assert "differs from torch" in run_python(code, right, wrong, ADD2_CACHE_DIR=tmp_path)
