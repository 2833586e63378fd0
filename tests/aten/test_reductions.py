"""Reductions along rows have torch's bits, in each of its regimes and on both sides of them."""

import random
import warnings

import pytest
import torch
from torch.nn import functional as F

import add2
from add2 import _runtime
from reduction_support import CHAINS, assert_as_eager, outcome, rows
from support import (
    assert_same,
    kernels_run,
    label,
    operators_run,
    recording_everything,
    run_python,
    taking,
    warm_up,
)

pytestmark = pytest.mark.filterwarnings("error:add2")

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def is_reduced(names):
    return any(part in x for x in names for part in ("sum", "mean", "amax", "norm", "softmax"))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize("name", CHAINS)
def test_each_regime(name, dtype):
    function, lengths = CHAINS[name]
    rng = random.Random(f"{name} {dtype}")
    for length in (
        lengths if dtype == torch.bfloat16 else rng.sample(lengths, len(lengths) // 3 + 1)
    ):
        shape = *rng.choice([(1,), (3,), (2, 2), (9,), (15,), (16,), (7, 19), (7, 19)]), length
        inputs = rows(shape, dtype), rows(shape, dtype).nan_to_num(0, 0, 0), rows((length,), dtype)
        assert is_reduced(assert_as_eager(function, inputs)), shape


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=label)
@pytest.mark.parametrize("name", ["mean", "layer_norm", "rms_norm", "softmax"])
def test_gradients(name, dtype):
    for length in (96, 768):
        x, y, w = (torch.randn(x, device="cuda").to(dtype) for x in [(5, 9, length)] * 2 + [length])
        inputs = x.requires_grad_(), y.requires_grad_(), w.requires_grad_("norm" not in name)
        with taking("cuda"):  # Or a small backward pass with nothing around it would be torch's.
            names = assert_as_eager(CHAINS[name][0], inputs)
        assert any("backward" in x or x == "sum" for x in names if is_reduced([x]))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.view(-1)[1 : 1 + 20 * 256].view(20, 256),
        lambda x: x[:, 4:260],
        lambda x: x[:, 1:257],
        lambda x: x[:, :130],
        lambda x: x[:256, :256].T,
        lambda x: x[:1, :256].expand(20, 256),
        lambda x: x[:24, :256].unflatten(0, (4, 6)).transpose(0, 1),
    ],
)
def test_views_before_and_after(view, device):
    def function(x, w):
        normed = F.layer_norm(x, w.shape, w)
        halves = (x * (x * w).mean(-1, keepdim=True)).chunk(2, -1)
        return x.sum(-1) * 2, normed.mT * 2, torch.cat(halves[::-1], -1), (x * 2).softmax(-1)[1:]

    x = view(torch.randn(300, 264, device=device))
    with recording_everything():
        assert_as_eager(function, (x, torch.randn(x.size(-1), device=device)))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize("length", [9217, 12000, 24512, 50257])
@pytest.mark.parametrize("widens", [False, True])
def test_softmax_over_a_vocabulary(length, widens, dtype):
    def function(x):
        x = x.float() if widens else x
        return x.softmax(-1), x.log_softmax(-1)

    assert {"_softmax", "_log_softmax"} <= assert_as_eager(function, [rows((120, length), dtype)])


def loss(logits, targets, reduction):
    return F.cross_entropy(
        logits.float().view(-1, logits.size(-1)), targets.view(-1), reduction=reduction
    )


def picked(logits, targets, _):
    capped = torch.tanh(logits / 30) * 30
    return capped.log_softmax(-1).gather(-1, targets.clamp(min=0).unsqueeze(-1)).squeeze(-1)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("function", "reduction"), [(loss, "mean"), (loss, "sum"), (loss, "none"), (picked, None)]
)
@pytest.mark.parametrize("classes", [32000, 50257])
def test_a_loss_stores_no_wide_logits(function, reduction, classes):
    logits = (torch.randn(2, 300, classes, device="cuda") * 3).bfloat16().requires_grad_()
    targets = torch.randint(classes, (2, 300), device="cuda")
    targets[0, :7] = -100
    assert_as_eager(lambda x: function(x, targets, reduction), [logits])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    outcome(add2.fuse(lambda x: function(x, targets, reduction)), [logits])
    assert torch.cuda.max_memory_allocated() - before < (1.1 if reduction else 3.1) * logits.nbytes


@pytest.mark.parametrize("reduction", ["mean", "none", None])
@pytest.mark.cuda
def test_one_element_of_each_row_is_picked_without_the_rest(reduction):
    x = torch.randn(2, 3, 9300, device="cuda").bfloat16().requires_grad_()
    targets = torch.tensor([5, -100, 0, 9299, 7, 7], device="cuda")

    def function(x):
        scores = x.float().view(6, -1) * 2 - 1
        if reduction:
            return F.nll_loss(scores, targets, reduction=reduction)
        return scores.gather(1, targets.abs()[:, None])

    with taking("cuda"):
        assert {"where", "mul", "gather"} <= assert_as_eager(function, [x])
        log = add2._C.fuse_log(lambda: add2.fuse(function)(x.detach()))
    assert 0 < log.bytes < 1000


def test_picking_from_reinterpreted_bits(device):
    words = torch.randint(1 << 23, (6, 9300), dtype=torch.int32, device=device)
    index = torch.randint(9300, (6, 1), device=device)
    with recording_everything():
        assert_as_eager(lambda x: (x | 0x3F800000).view(torch.float32).gather(-1, index), [words])


@pytest.mark.cuda
def test_the_gradient_of_a_loss_is_checked_at_its_first_use():
    def checks():
        """The check computes a log_softmax with torch's kernel, which the fused loss never does."""
        result = add2.fuse(loss)(logits, targets, "mean")
        return operators_run(result.backward).count("aten::_log_softmax")

    logits = torch.randn(300, 10007, device="cuda").bfloat16().requires_grad_()
    targets = torch.randint(10007, (300,), device="cuda")
    counts = warm_up(checks)
    assert sum(counts) >= 1 and checks() == 0


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize(
    ("batch", "rows_and_length", "is_ours"),
    [
        ((3, 7), (320, 320), True),
        ((9,), (501, 499), True),
        ((30_001,), (72,), True),
        ((16,), (64, 64), False),
    ],
)
def test_gather_with_one_index_for_a_batch(batch, rows_and_length, is_ours, dtype):
    index = torch.randint(77, rows_and_length, device="cuda")

    def function(x):
        return (x * 2).gather(-1, (index + 1).expand(*batch, *rows_and_length)) / 3

    x = rows((*batch, *rows_and_length[:-1], 78), dtype)
    assert ("gather" in assert_as_eager(function, [x])) == is_ours
    index = index.transpose(0, -1).contiguous().transpose(0, -1)
    assert_as_eager(function, [x])
    with pytest.raises(RuntimeError, match="same number of dimensions"):
        add2.fuse(torch.gather)(x, -1, index.flatten()[0])


@pytest.mark.cuda
@pytest.mark.parametrize(
    "call",
    [
        "torch.nn.functional.cross_entropy(logits, targets)",
        "logits.gather(1, targets.repeat(300).expand(99, -1)).sum()",
    ],
)
def test_an_index_out_of_range_is_an_error(call):
    code = f"""
        import add2, torch
        logits, targets = torch.randn(99, 20000, device="cuda"), torch.full((99,), 19999).cuda()
        for _ in range(4):
            add2.fuse(lambda: {call})().item()
        targets += 1
        try:
            add2.fuse(lambda: {call})().item()
        except RuntimeError as error:
            print("device-side assert" in str(error))
    """
    assert run_python(code).endswith("True\n")


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize(
    "shape", [(1, 64, 256, 256), (2, 64, 255, 257), (3, 96, 61, 67), (40, 64, 21, 21)]
)
def test_group_norm(shape, dtype):
    x, w, b = (torch.randn(x, device="cuda").to(dtype) for x in (shape, shape[1], shape[1]))
    x[0, 0, 0, 0], x[0, 4:8], x[0, 9] = torch.inf, 0, 1e-30
    inputs = [x.requires_grad_(), w, b]

    def function(x, w, b):
        return F.silu(F.group_norm(x, 32, w, b))

    has_many_short_groups = shape[0] > 8
    assert ("native_group_norm" in assert_as_eager(function, inputs)) != has_many_short_groups
    with taking("cuda"):
        assert "native_group_norm" in assert_as_eager(function, inputs)


@pytest.mark.cuda
def test_two_slices_of_one_reduction():
    def function(x, w):
        halves = [*F.layer_norm(x, w.shape, w).chunk(2), *x.softmax(-1).chunk(2)]
        return halves[0] * halves[1], halves[2] - halves[3]

    inputs = [torch.randn(x, device="cuda") for x in ((64, 96), 96)]
    assert is_reduced(assert_as_eager(function, inputs))


@pytest.mark.cuda
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 2).softmax(-1)[:, 1] + 1,
        lambda x: (x * 2).log_softmax(-1)[:, :1].cosh(),
        lambda x: F.layer_norm(x * 2, [96])[:, 5:6] * x,
    ],
)
def test_one_column_of_a_rowwise_result(function):
    assert is_reduced(assert_as_eager(function, [torch.randn(64, 96, device="cuda")]))


def test_saved_statistics_cost_no_pass(device):
    def function(x, w):
        return F.layer_norm(x, w.shape, w) @ w

    inputs = [torch.randn(x, device=device, requires_grad=True) for x in ((40, 96), 96)]
    with recording_everything():
        assert_as_eager(function, inputs)
        assert "native_layer_norm (2 in, 3 out" in add2.fuse(function).explain(*inputs)


def test_a_small_permuted_bias_and_a_write_that_nobody_sees_cost_no_pass(device):
    def function(q, bias):
        return (q @ q.mT).add_(bias.permute(2, 0, 1)).softmax(-1)

    inputs = torch.randn(8, 3, 32, 4, device=device), torch.randn(32, 32, 3, device=device)
    with recording_everything():
        assert assert_as_eager(function, inputs) == {"add_", "_softmax"}
        assert "add_, _softmax (2 in, 1 out" in add2.fuse(function).explain(*inputs)


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(9000, 128), (300, 4000), (9, 120_008)])
def test_rows_that_only_take_a_statistic(shape):
    def function(x, scale, w):
        return (x * scale).to(x.dtype) + w

    inputs = (
        rows(shape, torch.bfloat16),
        torch.randn(shape[0], 1, device="cuda"),
        rows(shape[1:], torch.bfloat16),
    )
    assert assert_as_eager(function, inputs) == {"mul", "_to_copy", "add"}
    assert (
        "kReductions = 0"
        in add2._C.fuse_log(lambda: add2.fuse(function)(*inputs)).kernels[0].source
    )


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("layer_norm", lambda x, w: F.layer_norm(x, w.shape, w, w)),
        ("layer_norm", lambda x, w: F.layer_norm(x.mT, w.shape, w, w)),
        ("rms_norm", lambda x, w: F.rms_norm(x, w.shape, w)),
        ("group_norm", lambda x, w: F.group_norm(x, 32, w, w)),
        ("softmax", lambda x, w: x.softmax(-1)),
        ("log_softmax", lambda x, w: x.log_softmax(-1)),
    ],
)
def test_enable(name, function):
    inputs = [
        torch.randn(x, device="cuda").bfloat16().requires_grad_() for x in ((40, 192, 192), 192)
    ]
    expected = outcome(function, inputs)
    with taking("cuda", verify=True):
        assert kernels_run(lambda: outcome(function, inputs)) >= 1
        for pair in zip(outcome(function, inputs), expected, strict=True):
            assert_same(*pair)
    assert add2.stats()[name].taken >= 3
    with taking("cuda", exclude=[name]):
        assert kernels_run(lambda: outcome(function, inputs)) == 0


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["mean", "layer_norm", "softmax"])
def test_another_order_is_noticed(name, monkeypatch):
    def reordered(source, *rest, real=_runtime.for_cuda):
        for kind, others in (("Sum", "32, 2"), ("Moments", "32, 2")):
            for height in (1, 4):
                source = source.replace(f"cuda::{kind}, 32, {height}", f"cuda::{kind}, {others}")
        return real(source, *rest)

    monkeypatch.setattr(_runtime, "for_cuda", reordered)
    inputs = [torch.randn(x, device="cuda").bfloat16() for x in ((32, 1024), (32, 1024), 1024)]
    with recording_everything(inexact=False), warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        assert_as_eager(CHAINS[name][0], inputs)
    assert ["differs from torch" in str(x.message) for x in heard] == [True]
