"""Each operator that enable() takes, against torch's own kernel."""

import random

import pytest
import torch
from torch.nn import functional as F

import add2
import opinfo
import support
from enabled_calls import CALLS
from fuzz_enable import fuzz_enable
from support import Coverage, assert_same, label, taking

# torch's CPU kernels for these round otherwise than its CUDA ones, which ours follow.
GPU_ONLY = {"addcmul", "silu", "gelu", "sigmoid", "tanh"}


def test_every_row_is_here():
    assert set(CALLS) == set(add2.stats())


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", support.FLOATS[:3], ids=label)
def test_row(name, dtype, device):
    """On a GPU the operands are large, and nothing is rigged."""
    on_gpu = device == "cuda"
    if support.reduces(name) and not on_gpu:
        pytest.skip("on the CPU it is torch's")
    rows, columns = (4096, 4096) if on_gpu else (64, 256)
    x, y = (support.random((rows, n * columns), dtype, device, on_gpu)[:, :columns] for n in (1, 2))
    expected = CALLS[name](x, y)
    with taking(device, Coverage.GAINS if on_gpu else Coverage.EVERYTHING):
        if support.reduces(name):
            support.warm_up(lambda: CALLS[name](x, y))
            add2.stats(reset=True)
        actual = CALLS[name](x, y)
    assert add2.stats()[name].taken > 0 and (add2.stats()[name].left == 0 or name == "copy")
    for got, wanted in zip(*map(torch.utils._pytree.tree_leaves, (actual, expected)), strict=True):
        if on_gpu:
            assert_same(got, wanted)
        else:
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


@pytest.mark.parametrize("alpha", [0, 0.0, -0.0])
def test_the_sign_of_a_zero_after_subtracting_nothing(alpha, device):
    a, b = torch.tensor([[0.0, -0.0, 0.0, -0.0], [1.0, 1.0, -1.0, -1.0]], device=device)
    expected = torch.sub(a, b, alpha=alpha), torch.rsub(b, a, alpha=alpha)
    with taking(device, Coverage.EVERYTHING):
        actual = torch.sub(a, b, alpha=alpha), torch.rsub(b, a, alpha=alpha)
    for pair in zip(actual, expected, strict=True):
        assert_same(*pair)
    assert add2.stats()["sub"].taken == isinstance(alpha, float)


def test_what_torch_does_as_well_is_left_to_it(device):
    x = torch.randn(512, 512, device=device)
    with taking(device, Coverage.GAINS):
        x.clone(), F.gelu(x), F.pad(x, (1, 1)), torch.cat([x, x, x])
    assert [add2.stats()[name].taken for name in ("gelu", "pad", "cat")] == [0, 0, 0]
    assert add2.stats()["copy"].left > 0


def is_taken(name, device, call, *operands):
    with taking(device, Coverage.GAINS):
        support.warm_up(lambda: call(*operands))  # torch runs a norm until it has been checked.
    return add2.stats()[name].taken > 0


def test_the_cpu_takes_what_it_wins():
    x = torch.ones(512, 512)

    def add_across(x):
        return x.view(x.shape[::-1]) + x.T

    for name, call, wins, loses in [
        ("mul", torch.mul, (x, x.half()), (x, x)),
        ("mul", torch.mul, (x[:65], x[:65].half()), (x[:64], x[:64].half())),
        ("mul", torch.mul, (x, x.half()), (x, x[0].half())),
        ("mul", torch.mul, (x, x.half()), (x[:, ::2], x[:, ::2].half())),
        ("add", torch.add, (x, x.int()), (x, x.double())),
        ("add", add_across, (x.view(32, -1),), (x.view(16, -1),)),
        ("copy", lambda x: x.to(torch.half, memory_format=torch.contiguous_format), (x.T,), (x,)),
        ("copy", lambda out: out.copy_(x.T), (x * 1,), (torch.ones(512, 513)[:, 1:],)),
        ("where", lambda x: torch.where(x > 0, x, x), (x,), (x[:, ::2],)),
        ("masked_fill", lambda mask: x.masked_fill(mask, 2), (x > 0,), (x[0] > 0,)),
    ]:
        assert is_taken(name, "cpu", call, *wins) and not is_taken(name, "cpu", call, *loses), name


@pytest.mark.cuda
def test_a_gpu_takes_what_it_wins():
    x = torch.ones(2048, 2048, device="cuda")
    large, wide = x.repeat(2, 2), x.repeat(2, 2)[:, :2048]

    def join(dim, count=3):
        return lambda x: torch.cat([x] * count, dim)

    def normalize(images):
        return F.group_norm(images, 8, x[0, :32], x[1, :32])

    for name, call, wins, loses in [
        ("silu", F.silu, (x[:, :520],), (x[:, :512],)),
        ("silu", F.silu, (wide,), (wide.clone(),)),
        ("div", torch.div, (x, x.half()), (x, x)),
        ("where", torch.where, (x[0] > 0, x, x), (x > 0, x, x)),
        ("where", lambda x: torch.where(x.T > 0, x, x), (large,), (x,)),
        (
            "addcmul",
            lambda n: (y := large.view(-1, n)).addcmul(y, large.view(n, -1).T),
            (64,),
            (32,),
        ),
        ("mul", torch.mul, (x[:32], x[:32]), (x[:33], x[:33])),
        ("neg", torch.neg, (large[:3072],), (large[:3071],)),
        ("neg", torch.neg, (wide,), (wide.clone(),)),
        ("sub", torch.sub, (x[:512], x[0]), (x[:512].double(), x[0].double())),
        ("sub", torch.sub, (x.double(), x[0].double()), (x[:512].double(), x[0].double())),
        ("pad", lambda x: F.pad(x, (1, 0)), (large.view(-1, 128),), (large.view(-1, 64),)),
        ("pad", lambda sides: F.pad(large.view(-1, 64), sides), ((0, 0, 1, 0),), ((1, 0),)),
        ("pad", lambda x: F.pad(x, (1, 0)), (x,), (x[1:],)),
        ("roll", lambda x: x.roll(1, 1), (large.view(-1, 2, 64),), (large.view(-1, 2, 32),)),
        ("roll", lambda x: x.roll(1, 1), (large,), (large.double(),)),
        ("cat", join(1), (wide,), (large,)),
        ("cat", join(1), (x.view(8, 2, 2, 2, -1),), (x.view(8, 2, 2, -1),)),
        ("cat", lambda n: join(1, n)(x), (2,), (3,)),
        ("softmax", lambda x: x.softmax(-1), (large,), (large[1:],)),
        ("softmax", lambda n: x.view(-1, n).softmax(-1), (64,), (128,)),
        ("softmax", lambda x: x.view(-1, 16).softmax(-1), (x[:1025],), (x[:1024],)),
        ("group_norm", normalize, (x.view(8, 32, -1),), (x.view(8, 32, -1)[1:],)),
        ("group_norm", normalize, (x.view(4, 32, -1)[1:],), (x.view(4, 32, -1)[2:],)),
    ]:
        taken = [is_taken(name, "cuda", call, *operands) for operands in (wins, loses)]
        assert taken == [True, False], (name, [getattr(one, "shape", one) for one in wins])


@pytest.mark.cuda
def test_blocks_whose_kernels_are_compiled():
    video, image = (
        torch.randn(x, device="cuda").half() for x in ((8, 4, 960, 833), (64, 56, 56, 97))
    )
    with taking("cuda", Coverage.GAINS, verify=True):
        F.pad(video, (1, 1, 1, 1, 2, 0)), image.roll((3, 3), (1, 2)), video.bfloat16().roll(1, 3)
    assert (add2.stats()["pad"].taken, add2.stats()["roll"].taken) == (1, 2)


def test_random_calls(device):
    counts = fuzz_enable(device, seed=1, cases=1500 if device == "cuda" else 4000)
    idle = {name for name, x in counts.items() if not x.taken}
    assert idle == ({*GPU_ONLY, *filter(support.reduces, CALLS)} if device == "cpu" else set())


def test_a_part_of_opinfo(device):
    pytest.importorskip("expecttest")
    chosen = set(random.Random(0).sample(range(700), 50))
    ours = {*add2.stats(), "constant_pad_nd", "to", "contiguous", "reshape"}
    total, different, counts = opinfo.compare(
        device, lambda i, op: i in chosen or op.name in ours, 6
    )
    assert not different and total > 500
    assert all(counts[name].taken for name in ("add", "mul", "div", "copy", "cat", "where", "pad"))
