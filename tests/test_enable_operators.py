"""Each operator that enable() takes, against torch's own kernel."""

import random

import pytest
import torch
from torch.nn import functional as F

import add2
import opinfo
import support
from fuzz_enable import fuzz_enable
from support import Appetite, assert_same, label, taking

aten = torch.ops.aten

# torch's CPU kernels for these round otherwise than its CUDA ones, which ours follow.
GPU_ONLY = {"addcmul", "silu", "gelu", "sigmoid", "tanh", "batch_norm"}


def normalise(x, y):
    mean, variance, weight, bias = y[:4, :64].contiguous()
    image = x.reshape(-1, 16, 16, 64).permute(0, 3, 1, 2)
    return aten.native_batch_norm(image, weight, bias, mean, variance.abs(), False, 0.1, 1e-5)


# x is a matrix, and y one of the same shape with gaps between its rows.
CALLS = {
    "add": lambda x, y: (x + y[0], y + 1.001),
    "sub": lambda x, y: (x - y[:, :1], torch.sub(x, y, alpha=0.3)),
    "rsub": lambda x, y: 1.5 - y,
    "mul": lambda x, y: (x * y[0], y * 0.3, x.float() * y),
    "div": lambda x, y: (x / y[0], y / 0.3),
    "neg": lambda x, y: -y,
    "addcmul": lambda x, y: (x.addcmul(y, y[0]), x.addcmul(y, y[0], value=0.3)),
    "copy": lambda x, y: (x.T.contiguous(), y.clone(), y.double(), y.float().half()),
    "where": lambda x, y: (torch.where(y[0] > 0, x, y), torch.where(x > 0, y, 0.3)),
    "masked_fill": lambda x, y: (x.masked_fill(y[0] > 0, -1e4), x.clone().masked_fill_(y > 0, 0.3)),
    "cat": lambda x, y: (torch.cat([x, y], 1), torch.cat([x, y[:, 3:], x], 1)),
    "stack": lambda x, y: (torch.stack([x[:, 1::2], y[:, ::2]], -1), torch.stack([x, y, x], 1)),
    "pad": lambda x, y: F.pad(y, (1, 2, 3, 0), value=0.3),
    "roll": lambda x, y: x.roll((3, -5), (0, 1)),
    "upsample_nearest": lambda x, y: F.interpolate(x.view(2, 8, -1, 256), scale_factor=2),
    "silu": lambda x, y: (F.silu(y), aten.silu_backward(x, y)),
    "gelu": lambda x, y: [
        f(y, approximate=kind)
        for kind in ("none", "tanh")
        for f in (F.gelu, lambda y, **kind: aten.gelu_backward(x, y, **kind))
    ],
    "sigmoid": lambda x, y: (y.sigmoid(), aten.sigmoid_backward(x, y)),
    "tanh": lambda x, y: (y.tanh(), aten.tanh_backward(x, y)),
    "batch_norm": normalise,
}


def test_every_row_is_here():
    assert set(CALLS) == set(add2.stats())


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", support.FLOATS[:3], ids=label)
def test_row(name, dtype, device):
    """On a GPU the operands are large, and nothing is rigged."""
    on_gpu = device == "cuda"
    rows, columns = (4096, 4096) if on_gpu else (64, 256)
    x, y = (support.random((rows, n * columns), dtype, device, on_gpu)[:, :columns] for n in (1, 2))
    expected = CALLS[name](x, y)
    with taking(device, Appetite.GAINS if on_gpu else Appetite.EVERYTHING):
        actual = CALLS[name](x, y)
    assert add2.stats()[name].taken > 0 and (add2.stats()[name].left == 0 or name == "copy")
    for got, wanted in zip(*map(torch.utils._pytree.tree_leaves, (actual, expected)), strict=True):
        if on_gpu:
            assert_same(got, wanted)
        elif wanted.numel():  # On the CPU batch norm returns no statistics.
            tolerance = 16 * torch.finfo(dtype).eps
            torch.testing.assert_close(
                got, wanted, rtol=tolerance, atol=tolerance, check_stride=True
            )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=label)
def test_every_16_bit_value(dtype, device):
    patterns = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)
    x = torch.stack([patterns, patterns], -1)[:, 0]
    functions = [
        torch.neg,
        F.silu,
        F.gelu,
        lambda x: F.gelu(x, approximate="tanh"),
        torch.sigmoid,
        torch.tanh,
    ]
    functions += [lambda x, to=to: x.to(to, copy=True) for to in support.FLOATS]
    expected = [function(x) for function in functions]
    with taking(device):
        actual = [function(x) for function in functions]
    for pair in zip(actual, expected, strict=True):
        assert_same(*pair)
    taken = {name for name, counts in add2.stats().items() if counts.taken}
    assert taken == {"neg", "copy", "silu", "gelu", "sigmoid", "tanh"} - (
        GPU_ONLY if device == "cpu" else set()
    )


def test_what_torch_does_as_well_is_left_to_it(device):
    x = torch.randn(512, 512, device=device)
    with taking(device, Appetite.GAINS):
        x.clone(), F.gelu(x), F.pad(x, (1, 1)), torch.cat([x, x, x])
    assert [add2.stats()[name].taken for name in ("gelu", "pad", "cat")] == [0, 0, 0]
    assert add2.stats()["copy"].left > 0


def is_taken(name, device, call, *operands):
    with taking(device, Appetite.GAINS):
        call(*operands)
    return add2.stats()[name].taken > 0


def test_the_cpu_takes_what_it_wins():
    x, tall, short = torch.ones(512, 512), torch.ones(3, 2**14), torch.ones(64)

    def select_rows(count, length):
        values = torch.ones(count, 16, length)
        return torch.where(torch.ones(16, 1, dtype=torch.bool), values, values)

    def select_from_gaps(mask):
        return torch.where(mask, x[:, :256], x[:, :256])

    def times_a_column(length):
        return torch.ones(64, length).half() * torch.ones(64, 1)

    def add_across(x):
        return x.view(x.shape[::-1]) + x.T

    for name, call, wins, loses in [
        ("add", torch.add, (short, short), (x[:8], x[:8])),
        ("mul", torch.mul, (x, x.half()), (x, x[0].half())),
        ("mul", torch.mul, (x[:8, ::2], x[0, ::2].half()), (x[:, ::2], x[:, ::2].half())),
        ("mul", torch.mul, (x[:8], x[:8].half()), (x[:16, ::2], x[:16, ::2].half())),
        ("add", torch.add, (x, x.double()), (x, x.cfloat())),
        ("add", torch.add, (x.T, x.half()), (tall.T, tall.T.contiguous().half())),
        ("add", torch.add, (x.T, x), (x[:64, :64].T * 1, x[:64, :64] * 1)),
        ("copy", torch.Tensor.contiguous, (x.T,), (tall.T,)),
        ("neg", lambda x, out: torch.neg(x, out=out), (x.T, x * 1), (short, short * 1)),
        ("mul", torch.mul, (x, x.int()), (x, x.long())),
        ("mul", times_a_column, (256,), (255,)),
        ("where", lambda x: torch.where(x > 0, x, x), (x[:, :256],), (x[:64, :256],)),
        ("where", lambda x: torch.where(x > 0, x, x), (x.half()[:, ::2],), (x[:, ::2],)),
        ("where", lambda x: torch.where(x > 0, x.T, x), (x,), (torch.ones(64, 64),)),
        ("masked_fill", lambda x: x.masked_fill(x > 0, 2), (x[:9],), (x[:8],)),
        ("where", select_rows, (64, 8), (64, 7)),
        ("where", select_rows, (32, 4), (33, 4)),
        ("add", add_across, (x.view(32, -1),), (x.view(16, -1),)),
        ("add", add_across, (x.view(16, -1).half(),), (x.view(16, -1),)),
        ("add", add_across, (x.repeat(2, 1).double(),), (x.double(),)),
        ("copy", lambda out: out.copy_(x.T), (x * 1,), (torch.ones(512, 513)[:, 1:],)),
        ("copy", torch.Tensor.contiguous, (x.cfloat().T,), (x.cdouble().T,)),
        ("copy", torch.Tensor.contiguous, (x.view(16, -1).T,), (x.view(2, 16, -1).mT,)),
        ("copy", torch.Tensor.contiguous, (x.view(2, 32, -1).mT,), (x.view(2, 16, -1).mT,)),
        ("where", select_from_gaps, (x[:, :256] > 0,), (x[0, :256] > 0,)),
    ]:
        assert is_taken(name, "cpu", call, *wins) and not is_taken(name, "cpu", call, *loses), name


@pytest.mark.cuda
def test_a_gpu_takes_what_it_wins():
    x = torch.ones(2048, 2048, device="cuda")
    large, wide = x.repeat(2, 2), x.repeat(2, 2)[:, :2048]

    def into_gaps(x):
        x.new_empty(len(x), x.size(1) + 1)[:, 1:].copy_(x)

    def join(dim, count=3):
        return lambda x: torch.cat([x] * count, dim)

    for name, call, wins, loses in [
        ("silu", F.silu, (x[:, :520],), (x[:, :512],)),
        ("silu", F.silu, (large[:, ::2],), (x[:, ::2],)),
        ("neg", torch.neg, (large[:3072],), (large[:3071],)),
        ("neg", torch.neg, (wide,), (wide.clone(),)),
        ("copy", into_gaps, (x[:2, :65],), (x[:2, :64],)),
        ("copy", into_gaps, (large.view(-1, 64),), (large.view(-1, 32),)),
        ("copy", into_gaps, (x.view(-1, 32),), (large.view(-1, 32),)),
        ("copy", into_gaps, (large.half().view(-1, 32),), (large.view(-1, 32),)),
        ("copy", into_gaps, (large.view(32, -1).T,), (large.view(-1, 32),)),
        ("copy", lambda step: x.clone()[:, ::step].copy_(x[:, ::step]), (3,), (4,)),
        ("div", torch.div, (x, x[0]), (x[:64], x[0])),
        ("div", lambda x: x / x[0], (x.half()[:, ::2],), (x[:, ::2],)),
        ("div", lambda n: x.view(-1, n) / x.view(n, -1).T, (64,), (32,)),
        ("div", torch.div, (wide, x[0].half()), (wide, x[0])),
        ("where", torch.where, (x[0] > 0, x, x), (x > 0, x, x)),
        ("where", lambda x: torch.where(x.T > 0, x, x), (large,), (x,)),
        ("addcmul", lambda x: x.addcmul(x, x.T), (x[:256, :256],), (x[:257, :257],)),
        (
            "addcmul",
            lambda n: (y := large.view(-1, n)).addcmul(y, large.view(n, -1).T),
            (16,),
            (8,),
        ),
        ("pad", lambda x: F.pad(x, (1, 0)), (large.view(-1, 256),), (large.view(-1, 128),)),
        ("pad", lambda sides: F.pad(large.view(-1, 64), sides), ((0, 0, 1, 0),), ((1, 0),)),
        ("roll", lambda x: x.roll(1, 1), (large.view(-1, 2, 32),), (large.view(-1, 2, 16),)),
        ("roll", lambda x: x.roll(1, 1), (large,), (large.double(),)),
        ("mul", torch.mul, (x[0, 4:], x[1, 4:]), (x[0, 4:], x[1, 3:-1])),
        ("add", torch.add, (x[:1024], x[1024:]), (x, x)),
        ("sub", torch.sub, (x[:512], x[0]), (x[:512].double(), x[0].double())),
        ("cat", join(1), (wide,), (large,)),
        ("cat", join(1), (x.view(8, 2, 2, 2, -1),), (x.view(8, 2, 2, -1),)),
        ("cat", join(1), (large[:, 1:].clone(),), (x[:, 1:].clone(),)),
        ("cat", join(1), (large.view(-1, 64)[:, :49],), (large.view(-1, 64)[:, :47],)),
        ("cat", join(0), (large[1:, 1:],), (large[1:, 1:].clone(),)),
        ("cat", join(0, 2), (x[:512],), (x[:1024],)),
        ("cat", join(1, 2), (large,), (x,)),
    ]:
        taken = [is_taken(name, "cuda", call, *operands) for operands in (wins, loses)]
        assert taken == [True, False], (name, [getattr(one, "shape", one) for one in wins])


def test_random_calls(device):
    counts = fuzz_enable(device, seed=1, cases=1500 if device == "cuda" else 4000)
    idle = {name for name, x in counts.items() if not x.taken}
    assert idle == (GPU_ONLY if device == "cpu" else set())


def test_a_part_of_opinfo(device):
    pytest.importorskip("expecttest")
    chosen = set(random.Random(0).sample(range(700), 50))
    ours = {*add2.stats(), "constant_pad_nd", "to", "contiguous", "reshape"}
    total, different, counts = opinfo.compare(
        device, lambda i, op: i in chosen or op.name in ours, 6
    )
    assert not different and total > 500
    assert all(counts[name].taken for name in ("add", "mul", "div", "copy", "cat", "where", "pad"))
