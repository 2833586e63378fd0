"""Reductions along rows have torch's bits, in each of its regimes and on both sides of them."""

import random
import warnings

import pytest
import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import add2
from add2 import _runtime
from support import (
    assert_same,
    gpu_kernels,
    kernels_run,
    label,
    operators_run,
    recording_everything,
    run_python,
    same_bits,
    taking,
)

pytestmark = pytest.mark.filterwarnings("error:add2")

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def llama_norm(x, y, w):
    h = x + y
    wide = h.float()
    return h, w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


# Each with the lengths at which torch's order changes, and some between.
SUMS = [8, 31, 33, 127, 128, 136, 1024, 4096, 8160, 8192, 10240]
NORMS = [8, 96, 128, 516, 768, 4096, 8200]
SOFTMAXES = [9, 49, 512, 1024, 1025, 2048, 2049, 9216]
CHAINS = {
    "sum": (lambda x, y, w: (x * y).sum(-1), SUMS),
    "mean": (llama_norm, SUMS),
    "amax": (lambda x, y, w: (x * w).amax(-1, keepdim=True), SUMS),
    "amax as stored": (lambda x, y, w: (peak := x.amax(-1, keepdim=True), x - peak), SUMS),
    "layer_norm": (lambda x, y, w: F.layer_norm(x + y, w.shape, w, w.flip(0)) * y, NORMS),
    "plain layer_norm": (lambda x, y, w: F.layer_norm(x * 2, w.shape) * (1 + w), NORMS),
    "rms_norm": (lambda x, y, w: F.rms_norm(x + y, w.shape, w), NORMS),
    "softmax": (lambda x, y, w: (x * 0.125 + y).softmax(-1), SOFTMAXES),
    "wide softmax": (lambda x, y, w: (x + y).softmax(-1, dtype=torch.float32).to(x.dtype), [512]),
    "attention's softmax": (lambda x, y, w: torch._safe_softmax(x + y, -1), [49, 512]),
    "log_softmax": (lambda x, y, w: (x + y).log_softmax(-1), SOFTMAXES),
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
    expected, actual = outcome(function, inputs), outcome(add2.fuse(function), inputs)
    with torch.autograd.set_multithreading_enabled(False):  # The log is this thread's.
        log = add2._C.fuse_log(lambda: actual.extend(outcome(add2.fuse(function), inputs)), int)
    described = [(x.shape, x.stride(), x.storage_offset()) for x in inputs]
    for i, (got, wanted) in enumerate(zip(actual, expected * 2, strict=True)):
        assert same_bits(got, wanted) and got.stride() == wanted.stride(), (i, described)
    return {name for kernel in log.kernels for name in kernel.operators}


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

    assert "sub" in assert_as_eager(function, [rows((120, length), dtype)])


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
def test_one_element_of_each_row_is_picked_without_the_rest(reduction, device):
    x = torch.randn(2, 3, 9300, device=device).bfloat16().requires_grad_()
    targets = torch.tensor([5, -100, 0, 9299, 7, 7], device=device)

    def function(x):
        scores = x.float().view(6, -1) * 2 - 1
        if reduction:
            return F.nll_loss(scores, targets, reduction=reduction)
        return scores.gather(1, targets.abs()[:, None])

    with recording_everything():
        assert {"where", "mul"} <= assert_as_eager(function, [x])
        assert "\n0 kernels" in "\n" + add2.fuse(function).explain(x)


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
    assert [checks(), checks()] == [1, 0]


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize(
    ("batch", "rows_and_length", "is_ours"),
    [
        ((3, 7), (320, 320), True),
        ((9,), (501, 499), True),
        ((30_001,), (72,), True),
        ((7,), (600, 600), False),
        ((16,), (64, 64), False),
    ],
)
def test_gather_with_one_index_for_a_batch(batch, rows_and_length, is_ours, dtype):
    index = torch.randint(77, rows_and_length[::-1], device="cuda").transpose(0, -1)

    def function(x):
        return (x * 2).gather(-1, (index + 1).expand(*batch, *rows_and_length)) / 3

    x = rows((*batch, *rows_and_length[:-1], 78), dtype)
    assert_as_eager(function, [x])
    with pytest.raises(RuntimeError, match="same number of dimensions"):
        add2.fuse(torch.gather)(x, -1, index.flatten()[0])
    ran = gpu_kernels(lambda: add2.fuse(function)(x))
    assert any("add2::cuda::gather" in name for name in ran) == is_ours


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
        logits, targets = torch.randn(99, 20000, device="cuda"), torch.full((99,), 20000).cuda()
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
    assert ("addcmul" in assert_as_eager(function, inputs)) != has_many_short_groups
    with taking("cuda"):
        assert "addcmul" in assert_as_eager(function, inputs)


@pytest.mark.cuda
def test_two_slices_of_one_reduction():
    def function(x, w):
        halves = [*F.layer_norm(x, w.shape, w).chunk(2), *x.softmax(-1).chunk(2)]
        return halves[0] * halves[1], halves[2] - halves[3]

    inputs = [torch.randn(x, device="cuda") for x in ((64, 96), 96)]
    assert is_reduced(assert_as_eager(function, inputs))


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
        in add2._C.fuse_log(lambda: add2.fuse(function)(*inputs), int).kernels[0].source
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
def test_the_norms_of_common_models_come_with_the_build(tmp_path):
    code = """
        import add2, torch
        from add2._runtime import nvrtc, stock
        from torch.nn import functional as F
        nvrtc.build = None
        add2.enable()
        for _ in range(2):  # At the first call torch runs the steps, while the kernel is checked.
            add2.stats(reset=True)
            for n in {*stock.LAYER_NORMS, *stock.RMS_NORMS}:
                x = torch.ones(8, 4000, n, dtype=torch.bfloat16, device="cuda")
                w, b = (x[0, 0].clone().requires_grad_() for _ in range(2))
                if n in stock.RMS_NORMS:
                    F.rms_norm(x, [n], w)
                else:
                    F.layer_norm(x.requires_grad_(), [n], w, b).backward(x.detach() + 1)
        print(add2.stats()["layer_norm"].left, add2.stats()["rms_norm"].left)
    """
    assert run_python(code, cwd=tmp_path, ADD2_CACHE_DIR=tmp_path) == "0 0\n"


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
