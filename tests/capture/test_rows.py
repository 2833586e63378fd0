"""`f.foreach` is a loop over the rows, in few launches where nothing can tell."""

import math

import pytest
import torch
from torch.utils._pytree import tree_leaves

import add2
from support import as_eager, kernels_run, random, same_bits, vectors

pytestmark = pytest.mark.filterwarnings("error:add2")


def sgd(weight, grad, momentum, rate):
    momentum.mul_(0.9).add_(grad)
    weight.copy_(weight - rate * momentum)


def decayed(w, g, m, rate):
    return sgd(w, g * math.sqrt(2) + w, m, rate)


def state(device, shapes):
    torch.manual_seed(0)
    dtypes = torch.bfloat16, torch.bfloat16, torch.float32
    return [[random(shape, dtype, device) for shape in shapes] for dtype in dtypes]


@pytest.mark.parametrize(
    ("function", "launches"),
    [
        (sgd, 1),
        (decayed, 1),
        (lambda w, g, m, rate: (w * rate, m.add_(g), None), 1),
        (lambda w, g, m, rate: m.mul_(rate if w.dim() > 1 else 1.0), 3),
        (lambda w, g, m, rate: m.add_(g * 2 / g.flip(0)), 12),
    ],
)
def test_rows_have_their_own_results(function, launches, device):
    shapes = [(5,), (3, 700), (4099,)] * 4
    actual, expected = state(device, shapes), state(device, shapes)
    results = add2.fuse(function).foreach(*actual, rate=0.1)
    wanted = [function(*row, 0.1) for row in zip(*expected, strict=True)]
    for got, reference in zip(
        *map(tree_leaves, ([actual, results], [expected, wanted])), strict=True
    ):
        assert got is reference is None or same_bits(got, reference)
    assert all(x._version for x in actual[2])
    assert kernels_run(lambda: add2.fuse(function).foreach(*actual, 0.2)) == launches


def test_rows_that_cannot_be_batched_leave_the_rest_batched(device):
    actual, expected = (state(device, [(6, 4)] * 4 + [()]) for _ in range(2))
    for weights, _, _ in (actual, expected):
        weights[1] = weights[1].T.contiguous().T
    add2.fuse(sgd).foreach(*actual, 0.1)
    for row in zip(*expected, strict=True):
        sgd(*row, 0.1)
    assert all(map(same_bits, tree_leaves(actual), tree_leaves(expected)))
    assert kernels_run(lambda: add2.fuse(sgd).foreach(*actual, 0.1)) == 3


def test_every_row_is_checked_first_and_shared_rows_keep_their_order(device):
    weights, grads, momenta = state(device, [(5,)] * 3)
    before = [x.clone() for x in momenta]
    with pytest.raises(RuntimeError, match="at index 2"):
        add2.fuse(sgd).foreach(weights, [*grads[:2], grads[2][:4]], momenta, 0.1)
    with pytest.raises(ValueError, match="one length"):
        add2.fuse(sgd).foreach(weights, grads[:2], momenta, 0.1)
    assert all(map(torch.equal, momenta, before))

    x = torch.ones(100_000, device=device)
    add2.fuse(lambda a, b: a.mul_(2).add_(b)).foreach([x] * 4, [x] * 4)
    assert x.unique() == 4**4


def along(function, *lists):
    if hasattr(function, "foreach"):
        return function.foreach(*lists)
    return [function(*row) for row in zip(*lists, strict=True)]


@pytest.mark.parametrize(
    "body",
    [
        "return p.mul_(rates[p]).add_(1)",
        "return p.mul_(2).add_(getattr(p, 'flag', 0))",
        "return p.mul_(2).add_(1 if p is rows[1] else 2)",
        "return p.mul_(2).add_(1 if p.grad is None else 2)",
        "return p.mul_(2).add_(p.storage_offset())",
        "counts['step'] += 1; return p.mul_(2).add_(counts['step'])",
        "global calls; calls += 1; return p * 2 + 1",
        "return p.add_(torch.randn(p.shape, device=p.device))",
        "return p.add_(torch.rand_like(p) * 2)",
        "return (p * p + 1).t()",
        "return (p * p + 1).flatten()",
        "return lazy.setdefault(p, torch.zeros_like(p)).add_(p * 2)",
        "return p.mul_(2).add_(float(rows[0].sum()))",
    ],
)
def test_a_function_that_can_tell_rows_apart_runs_once_for_each(body, device):
    def program(fuse):
        rows = list(vectors(device, 1, size=(3, 4, 4))[0])
        rows[2].flag, rows[1].grad = 5, torch.ones_like(rows[1])
        rates = dict(zip(rows, (1.0, 2.0, 3.0), strict=True))
        scope = {"rows": rows, "rates": rates, "counts": {"step": 0}, "calls": 0, "lazy": {}}
        exec(f"import torch\ndef function(p):\n    {body}", scope)
        results = along(fuse(scope["function"]), rows)
        return results, rows, scope["calls"], scope["counts"], torch.rand(1, device=device)

    as_eager(program)


def test_rows_with_gradients(device):
    def program(fuse):
        rows = vectors(device, 3, grad=True)
        return torch.autograd.grad(sum(along(fuse(lambda p: p * p + p), rows)).sum(), rows)

    as_eager(program)
