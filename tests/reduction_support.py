"""Functions that reduce along rows, their operands, and their comparison with eager."""

import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import add2
from support import same_bits, warm_up


def llama_norm(x, y, w):
    h = x + y
    wide = h.float()
    return h, w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


# Each with the lengths at which torch's order changes, and some between.
SUM_LENGTHS = [8, 31, 33, 127, 128, 136, 1024, 4096, 8160, 8192, 10240]
NORM_LENGTHS = [8, 96, 128, 516, 768, 4096, 8200]
SOFTMAX_LENGTHS = [9, 49, 512, 1024, 1025, 2048, 2049, 9216]
CHAINS = {
    "sum": (lambda x, y, w: (x * y).sum(-1), SUM_LENGTHS),
    "mean": (llama_norm, SUM_LENGTHS),
    "amax": (lambda x, y, w: (x * w).amax(-1, keepdim=True), SUM_LENGTHS),
    "amax as stored": (lambda x, y, w: (peak := x.amax(-1, keepdim=True), x - peak), SUM_LENGTHS),
    "layer_norm": (lambda x, y, w: F.layer_norm(x + y, w.shape, w, w.flip(0)) * y, NORM_LENGTHS),
    "plain layer_norm": (lambda x, y, w: F.layer_norm(x * 2, w.shape) * (1 + w), NORM_LENGTHS),
    "rms_norm": (lambda x, y, w: F.rms_norm(x + y, w.shape, w), NORM_LENGTHS),
    "softmax": (lambda x, y, w: (x * 0.125 + y).softmax(-1), SOFTMAX_LENGTHS),
    "wide softmax": (lambda x, y, w: (x + y).softmax(-1, dtype=torch.float32).to(x.dtype), [512]),
    "attention's softmax": (lambda x, y, w: torch._safe_softmax(x + y, -1), [49, 512]),
    "log_softmax": (lambda x, y, w: (x + y).log_softmax(-1), SOFTMAX_LENGTHS),
}


def rows(shape, dtype, device="cuda", skew=0):
    """Where there are enough, the first few are hostile."""
    memory = torch.randn(torch.Size(shape).numel() + skew, device=device) * 3 + 1
    x = memory.to(dtype)[skew:].view(shape)
    if (flat := x.view(-1, shape[-1])).size(0) > 8:
        flat[0], flat[1, 3], flat[2, -1], flat[3], flat[4] = (
            -torch.inf,
            torch.nan,
            torch.inf,
            0,
            -0.0,
        )
        flat[5, ::2] = -torch.inf
    return x


def outcome(function, inputs):
    results = tree_leaves(function(*inputs))
    torch.manual_seed(1)
    seeds, leaves = list(map(torch.randn_like, results)), [x for x in inputs if x.requires_grad]
    gradients = torch.autograd.grad(results, leaves, seeds, allow_unused=True) if leaves else []
    return [x.detach() for x in (*results, *gradients) if x is not None]


def assert_as_eager(function, inputs):
    """Returns the operators that were in our kernels."""
    expected = outcome(function, inputs)
    calls = warm_up(lambda: outcome(add2.fuse(function), inputs))
    with torch.autograd.set_multithreading_enabled(False):  # The log is this thread's.
        log = add2._C.fuse_log(lambda: calls.append(outcome(add2.fuse(function), inputs)))
    described = [(x.shape, x.stride(), x.storage_offset()) for x in inputs]
    for actual in calls:
        for i, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
            assert same_bits(got, wanted) and got.stride() == wanted.stride(), (i, described)
    return {name for kernel in log.kernels for name in kernel.operators}


NORMS = {
    "layer_norm": lambda x, w, b: F.layer_norm(x, w.shape, w, b),
    "no bias": lambda x, w, b: F.layer_norm(x, w.shape, w),
    "rms_norm": lambda x, w, b: F.rms_norm(x, w.shape, w),
}


def drawn(shape, dtype):
    """The input, weight, bias and the output's gradient."""
    sizes = shape, shape[-1:], shape[-1:], shape
    return [torch.randn(x, device="cuda").to(dtype) for x in sizes]
