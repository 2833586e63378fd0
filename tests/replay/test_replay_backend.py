"""The mode "reduce-overhead": a replayed call gives eager's bits, at a bounded cost."""

import gc
import logging
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

import add2
import add2._backend
from add2._replay import cache, recording, replayed
from add2._replay.buffers import Results
from add2._replay.capture import Capture
from add2._replay.effects import find_effects
from add2._replay.flags import Contexts, kernel_flags
from support import assert_same

pytestmark = pytest.mark.filterwarnings("error:add2")
is_only_thread = recording.is_only_thread


def drop_all_graphs():
    torch._dynamo.reset()
    for record in cache.records():
        record.drop_graphs()


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    # Idle threads that other tests have left must not change how these are captured.
    monkeypatch.setattr(recording, "is_only_thread", lambda: True)
    # Nor must the number of replays depend on which kernels other tests have compiled.
    monkeypatch.setattr(recording, "compilations", lambda: 0)
    drop_all_graphs()
    with torch.no_grad():
        yield
    drop_all_graphs()


@pytest.fixture
def count(monkeypatch):
    """How many captures were begun, and how many replays were made."""
    counter = Counter()

    def counted(name, method):
        return lambda *args: counter.update([name]) or method(*args)

    monkeypatch.setattr(Capture, "__init__", counted("captures", Capture.__init__))
    monkeypatch.setattr(Capture, "replay", counted("replays", Capture.replay))
    return counter


@pytest.fixture
def hints():
    heard, handler = [], logging.Handler()
    handler.emit = lambda record: heard.append(record.getMessage())
    torch._logging.set_logs(perf_hints=True)
    replayed._hints.addHandler(handler)
    yield heard
    replayed._hints.removeHandler(handler)
    torch._logging.set_logs()


def replaying(function, **options):
    return torch.compile(function, backend="add2", mode="reduce-overhead", **options)


def randn(*shape, dtype=None):
    return torch.randn(shape, dtype=dtype, device="cuda")


def assert_all_same(actual, expected):
    for pair in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert len({(x.is_conj(), x.is_neg(), x.requires_grad) for x in pair}) == 1
        assert_same(*(x.detach().resolve_conj().resolve_neg() for x in pair))


def assert_as_eager(function, program, **options):
    """`program(call)` returns the same for the compiled function as for the plain one."""
    results = []
    for call in (replaying(function, **options), function):
        torch.manual_seed(0)
        results.append(program(call))
    assert_all_same(*results)


def test_a_cpu_tensor_is_not_replayed_and_the_log_says_why(hints):
    assert [replaying(torch.neg)(torch.ones(2)).sum() for _ in range(3)] == [-2] * 3
    assert len(hints) == 1 and "not a dense tensor on a GPU" in hints[0]


@pytest.mark.cuda
def test_results_last_and_every_change_takes_effect(count):
    model, x = nn.Linear(8, 8, device="cuda"), randn(3, 8)

    def function(x, scale):
        return model(x) * scale + x

    compiled, seen = replaying(function), []
    for change in (
        lambda: None,
        lambda: model.weight.add_(1),
        lambda: setattr(model, "bias", nn.Parameter(randn(8))),
        lambda: setattr(model.weight, "data", model.weight * 2),
        lambda: model.cpu().cuda(),
    ):
        change()
        for scale in (0.5, 0.5, 0.5, 3.0, 3.0, 3.0):
            x, before = x + 1, count["replays"]
            seen.append((compiled(x, scale), function(x, scale)))
        assert count["replays"] == before + 1
    for pair in seen:
        assert_same(*pair)


# What a call writes.


@torch.library.custom_op("add2_tests::undeclared_write", mutates_args=())
def undeclared_write(x: torch.Tensor) -> torch.Tensor:
    return x.data.mul_(2) + 1


undeclared_write.register_fake(torch.empty_like)

# Each writes its first argument and only reads its second.
WRITERS = {
    ".data": lambda a, b: a.data.mul_(0.9).add_(b) + 1,
    "foreach": lambda a, b: torch._foreach_add_([a], [b])[0] + 1,
    "out": lambda a, b: torch.mul(b, 2, out=a) + 1,
    "batch_norm": lambda a, b: F.batch_norm(b, a[0], a[1], training=True),
    "native_batch_norm": lambda a, b: torch.native_batch_norm(b, None, None, *a[:2], True, 0.1, 1),
    "instance_norm": lambda a, b: F.instance_norm(b.T[None], a[0], a[1]),
    "custom": lambda a, b: undeclared_write(a[1:]) + b[1:],
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writes_are_found_without_running_the_call(name, mode):
    with mode():
        args = torch.ones(4, 8), torch.ones(4, 8)
        assert find_effects(WRITERS[name], args, []).written == {0}
    assert all((x == 1).all() for x in args)


@pytest.mark.cuda
@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writes_are_copied_back(name, mode, count):
    def program(call):
        states = [randn(4, 8).abs() for _ in range(4)]
        return [call(state, randn(4, 8)) for state in states], states

    with mode():
        assert_as_eager(WRITERS[name], program)
    assert count == {"captures": 1, "replays": 3}


@pytest.mark.cuda
def test_a_replay_advances_the_versions_that_eager_does(count):
    compiled = replaying(lambda a, b, c: a.add_(1) + b.data.add_(1) + c)
    for _ in range(3):
        args = [randn(3) for _ in range(3)]
        before = [x._version for x in args]
        compiled(*args)
        assert [x._version > old for x, old in zip(args, before, strict=True)] == [1, 0, 0]
    assert count["replays"] == 2


@pytest.mark.cuda
def test_a_triton_kernel_writes_its_argument(count):
    global tl
    triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")

    @triton.jit
    def increment(values):
        addresses = values + tl.arange(0, 64)
        tl.store(addresses, tl.load(addresses) + 1)

    def function(x):
        increment[(1,)](x)
        return x * 2

    def program(call):
        states = [randn(64) for _ in range(4)]
        return [call(x) for x in states], states

    assert_as_eager(function, program, fullgraph=True)
    assert count["replays"] == 3


@pytest.mark.cuda
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writes_arrive_and_views_stay_views(static, mode, count):
    def function(state, x):
        state[1:].add_(x * 2)
        total = state * x[0]
        return state[0], total, total.T

    compiled = replaying(function)
    with mode():
        for _ in range(2):
            ours, torchs = (torch.zeros(5, 3, device="cuda")[1:] for _ in range(2))
            if static:
                torch._dynamo.mark_static_address(ours)
            for _ in range(4):
                x = randn(1, 3).expand(3, 3)
                results = compiled(ours, x)
                assert_all_same([results, ours], [function(torchs, x), torchs])
            assert results[0].data_ptr() == ours.data_ptr()
            assert results[1].data_ptr() == results[2].data_ptr()
    assert count["replays"] >= 6


@pytest.mark.cuda
def test_arguments_that_share_memory(count):
    compiled = replaying(lambda a, b: a.add_(1) * b)
    for shares in (False, False, False, True, True):
        a = torch.ones(4, device="cuda")
        assert compiled(a, a[:] if shares else a.clone()).unique() == (4 if shares else 2)
    assert count["replays"] == 2


# Flags.


@contextmanager
def setting(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def calling(setter, value, before):
    setter(value)
    try:
        yield
    finally:
        setter(before)


CUDA, CUDNN = torch.backends.cuda, torch.backends.cudnn
MATH_FIRST = [
    SDPBackend.MATH,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
]
CHANGES = {
    "cudnn": partial(setting, CUDNN, "enabled", False),
    "cudnn tf32": partial(setting, CUDNN, "allow_tf32", False),
    "cudnn deterministic": partial(setting, CUDNN, "deterministic", True),
    "cudnn benchmark": partial(setting, CUDNN, "benchmark", True),
    "conv precision": partial(setting, CUDNN.conv, "fp32_precision", "ieee"),
    "matmul tf32": partial(setting, CUDA.matmul, "allow_tf32", True),
    "fp16 sums": partial(setting, CUDA.matmul, "allow_fp16_accumulation", True),
    "fp16 split": partial(setting, CUDA.matmul, "allow_fp16_reduced_precision_reduction", False),
    "bf16 split": partial(setting, CUDA.matmul, "allow_bf16_reduced_precision_reduction", False),
    "math attention": partial(calling, CUDA.allow_fp16_bf16_reduction_math_sdp, True, False),
    "deterministic": partial(calling, torch.use_deterministic_algorithms, True, False),
    "attention": partial(sdpa_kernel, SDPBackend.MATH),
    "attention priority": partial(sdpa_kernel, MATH_FIRST, set_priority=True),
    "autocast": partial(
        calling, partial(torch.set_autocast_dtype, "cuda"), torch.bfloat16, torch.half
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_flag_is_in_the_key(name):
    before = kernel_flags()
    with CHANGES[name]():
        assert len({before, kernel_flags()}) == 2


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["cudnn tf32", "fp16 sums", "attention priority"])
def test_a_flag_that_changes_after_the_capture(name, count):
    def function(image, filters, q):
        return F.conv2d(image, filters), q @ q.mT, F.scaled_dot_product_attention(q, q, q)

    def program(call):
        args = randn(4, 64, 16, 16), randn(64, 64, 3, 3), randn(2, 2, 128, 64, dtype=torch.half)
        results = [call(*args) for _ in range(3)]
        with CHANGES[name]():
            return results, [call(*args) for _ in range(3)]

    assert_as_eager(function, program)
    assert count == {"captures": 2, "replays": 4}


def test_a_run_that_fails_inside_contexts_leaves_none_entered():
    before = kernel_flags(), torch.is_autocast_enabled("cpu"), torch.is_autocast_cache_enabled()
    with Contexts():
        entered = torch.autocast("cpu"), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH)
        for context in entered:
            context.__enter__()
    after = kernel_flags(), torch.is_autocast_enabled("cpu"), torch.is_autocast_cache_enabled()
    torch.autocast_increment_nesting()
    assert torch.autocast_decrement_nesting() == 0 and after == before


# Tensors that are more than their elements.


@pytest.mark.cuda
@pytest.mark.parametrize("prepare", [lambda x: x, torch.conj, torch._neg_view])
def test_conjugate_and_negative_bits(prepare, count):
    def function(x):
        return (x * 3).conj(), (x - 1).conj().imag, x.conj(), x.imag, x[1:]

    def program(call):
        return [call(prepare(randn(4, 4, dtype=torch.complex64))) for _ in range(3)]

    assert_as_eager(function, program)
    assert count["replays"] == 2


@pytest.mark.cuda
def test_results_keep_their_identity_and_requires_grad(count):
    weight = nn.Parameter(randn(4, 4))

    def function(x):
        return x.contiguous(), weight.detach(), weight[0], x.detach(), x + weight

    compiled = replaying(function)
    for _ in range(3):
        x = randn(4, 4).requires_grad_()
        assert_all_same(results := compiled(x), function(x))
        assert results[0] is x
    assert count["replays"] == 2


@pytest.mark.cuda
def test_a_dual_tensor_keeps_its_tangent(count):
    def program(call):
        results = [call(randn(9)) for _ in range(3)]
        with forward_ad.dual_level():
            duals = [call(forward_ad.make_dual(randn(9), randn(9))) for _ in range(3)]
            return results, [tuple(forward_ad.unpack_dual(x)) for x in duals]

    assert_as_eager(lambda x: x * x - x, program)
    assert count["replays"] == 2


@pytest.mark.cuda
def test_as_strided_reaches_outside_a_slice(count):
    def program(call):
        base = randn(1024)
        return [call(base.normal_()[start : start + 64]) for start in (64, 64, 64, 128, 128, 128)]

    assert_as_eager(lambda x: x.as_strided((8, 8), (100, 1), 3) + 1, program)
    assert count == {"captures": 2, "replays": 4}


# Streams and threads.


@pytest.mark.cuda
def test_graphs_of_two_streams_overlap(count):
    def program(call):
        work = [
            (torch.cuda.Stream(), *(randn(32, 1 << 16, dtype=torch.bfloat16) for _ in range(2)))
            for _ in range(2)
        ]
        results = []
        for _ in range(12):
            torch.cuda.synchronize()
            for stream, a, b in work:
                with torch.cuda.stream(stream):
                    torch.cuda._sleep(2_000_000)  # So that the other stream catches up.
                    results.append(call(a, b))
        torch.cuda.synchronize()
        return results

    assert_as_eager(lambda a, b: [a[i:] @ b.T for i in range(8)], program)
    assert count == {"captures": 2, "replays": 22}


@pytest.mark.cuda
def test_a_graph_outlives_torchs_cublas_workspaces(count):
    a = randn(32, 1 << 16, dtype=torch.bfloat16)
    compiled = replaying(lambda a: a @ a.T)
    for _ in range(2):
        compiled(a), compiled(a)
        drop_all_graphs()
    compiled(a), compiled(a)
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    assert_same(compiled(a), a @ a.T)
    assert count == {"captures": 3, "replays": 4}


@pytest.mark.cuda
@pytest.mark.parametrize("draws", [False, True])
def test_another_thread_draws_and_synchronizes_during_a_capture(draws, count, monkeypatch):
    monkeypatch.setattr(recording, "is_only_thread", is_only_thread)
    record, waiting = recording.record, []

    def record_with_company(call, *args):
        def interrupted():
            other.submit(lambda: torch.rand(8, device="cuda").sum().item()).result()
            started = threading.Event()
            waiting.append(other.submit(lambda: started.set() or torch.cuda.synchronize()))
            started.wait()
            return call()

        return record(interrupted, *args)

    def function(x):
        return (x @ x).tanh() + (torch.rand_like(x) > 2 if draws else 0)

    monkeypatch.setattr(recording, "record", record_with_company)
    compiled, x = replaying(function), randn(16, 16)
    with ThreadPoolExecutor(1) as other:
        other.submit(lambda: torch.rand(8, device="cuda").sum().item()).result()
        for _ in range(4):
            assert_same(compiled(x.normal_()), function(x))
    assert [x.result() for x in waiting] == [None]
    assert count["replays"] == (0 if draws and recording._HAS_OLD_GRAPHS else 3)


@pytest.mark.cuda
def test_threads_share_a_compiled_model(count, monkeypatch):
    monkeypatch.setattr(recording, "is_only_thread", is_only_thread)
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64)).cuda()

    def program(call):
        inputs = [randn(4, 64) for _ in range(40)]
        call(inputs[0])
        with ThreadPoolExecutor(3) as threads:
            return list(threads.map(torch.no_grad()(lambda x: call(x)), inputs))

    assert_as_eager(model, program)
    assert count["captures"] == 1 and count["replays"] >= 37


@pytest.mark.cuda
@pytest.mark.parametrize("is_alone", [False, True])
def test_replays_inside_a_fused_call(is_alone, count, monkeypatch):
    monkeypatch.setattr(recording, "is_only_thread", lambda: is_alone)

    def program(call):
        outer = lambda x: call(x + 1) * call(x + 2)  # noqa: E731
        return [(outer if call is function else add2.fuse(outer))(randn(99)) for _ in range(3)]

    def function(x):
        return F.dropout(x, 0.5 if is_alone else 0) * 3

    assert_as_eager(function, program)
    assert count["replays"] == 5


@pytest.mark.cuda
def test_graphs_in_and_out_of_inference_mode(count):
    def program(call):
        with torch.inference_mode():
            results = [call(randn(9)) for _ in range(3)]
        return results, [call(randn(9)) for _ in range(3)]

    assert_as_eager(lambda x: F.dropout(x) + 1, program)
    assert count["replays"] == 4


# What is not replayed.


@torch.library.custom_op("add2_tests::hidden_wait", mutates_args=())
def hidden_wait(x: torch.Tensor) -> torch.Tensor:
    return x * x.sum().item()


hidden_wait.register_fake(torch.empty_like)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * x.sum().item(), "back from the GPU"),
        (lambda x: x[x > 0] * 2, "back from the GPU"),
        (lambda x: x.add_(x, alpha=x[0]), "fake tensors"),
        (lambda x: hidden_wait(torch.rand_like(x) * x + 1) + 1, "the capture failed"),
    ],
)
def test_what_cannot_be_captured_still_runs(function, reason, hints, count):
    def run(wrap):
        torch.manual_seed(0)
        calls = [wrap(function)] * 4 + [wrap(lambda x: F.dropout(x) + 1)] * 4
        results = [call(randn(9)) for call in calls]
        torch.cuda.empty_cache()
        return results

    assert_all_same(run(partial(replaying, fullgraph=True)), run(lambda f: f))
    assert [reason in x for x in hints] == [True] and count["replays"] == 3


# Limits.


def reserved_megabytes():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() >> 20


@pytest.mark.cuda
def test_idle_graphs_give_way_and_all_are_freed_with_the_model(count, monkeypatch):
    monkeypatch.setattr(cache, "MAX_GRAPHS", 4)
    model = nn.Linear(64, 64, device="cuda")
    compiled = replaying(model, dynamic=True)
    for rows in range(2, 22):
        for _ in range(20):
            compiled(randn(rows, 64))
    assert len(cache.records()) == 4 and count == {"captures": 20, "replays": 20 * 19}
    del model, compiled
    gc.collect()
    assert not cache.records()


@pytest.mark.cuda
def test_more_shapes_in_turn_than_graphs(count, monkeypatch):
    monkeypatch.setattr(cache, "MAX_GRAPHS", 4)
    assert_as_eager(
        torch.tanh, lambda call: [call(randn(n)) for n in list(range(2, 9)) * 30], dynamic=True
    )
    assert count == {"captures": 4, "replays": 4 * 29}


@pytest.mark.cuda
def test_capturing_stops_when_shapes_do_not_come_back(count, monkeypatch):
    monkeypatch.setattr(cache, "MAX_GRAPHS", 4)
    assert_as_eager(
        torch.tanh, lambda call: [call(randn(2 + i // 3)) for i in range(300)], dynamic=True
    )
    assert 4 <= count["captures"] < 20


@pytest.mark.cuda
def test_a_buffer_that_each_call_assigns_is_not_captured_again_and_again(count, monkeypatch):
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(8, device="cuda"))

        def forward(self, x):
            self.total = self.total + x
            return self.total * 2

    monkeypatch.setattr(replayed, "kernel_flags", lambda: count.update(["keys"]))
    compiled, eager, x = replaying(Sum()), Sum(), randn(8)
    for _ in range(100):
        assert_same(compiled(x), eager(x))
    assert count["captures"] <= 2 and 0 < count["keys"] < 40


@pytest.mark.cuda
def test_a_slice_does_not_cost_its_span(count):
    def program(call):
        return [call(table.normal_()[:, :width]) for width in (4, 4, 4, 8, 8, 8)]

    table = randn(1 << 14, 1024)
    assert_as_eager(lambda x: x.sum(1), program, dynamic=False)
    assert count["replays"] == 4
    assert cache.held_bytes(cache.records(), table.device) < table.nbytes / 8


@pytest.mark.cuda
def test_graphs_are_limited_by_bytes(count, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 64 << 20)

    def function(x):
        return (x[:, None] * x).cumsum(1).amax(1)  # Only the intermediates are large.

    compiled = replaying(function, dynamic=True)
    for _ in range(2):
        compiled(randn(8))
    before = reserved_megabytes()
    for size in range(1000, 5000, 250):
        for _ in range(4):
            assert_same(compiled(x := randn(size)), function(x))
        assert reserved_megabytes() <= before + 64 + 24  # Eager may keep a segment too.
    assert count["replays"] >= 6


@pytest.mark.cuda
@pytest.mark.parametrize("step", ["capture", "results", "call"])
def test_out_of_memory_drops_the_graphs_and_runs_the_call(step, count, monkeypatch):
    failures = []

    def failing(function, is_due=lambda: True):
        def call(*args):
            result = function(*args)
            if failures and is_due():
                failures.pop()
                torch.empty(1 << 45, device="cuda")
            return result

        return call

    is_capturing, model = torch.cuda.is_current_stream_capturing, add2._backend.FusedModel
    if step == "results":
        monkeypatch.setattr(Results, "allocate", failing(Results.allocate))
    else:
        is_due = lambda: is_capturing() == (step == "capture")  # noqa: E731
        monkeypatch.setattr(add2._backend, "FusedModel", lambda x: failing(model(x), is_due))

    def program(call):
        results = [call(randn(size)) for size in (8, 8, 9)]
        if call is not function:
            assert len(cache.records()) == 1
            failures.append(step)
        results.append(call(randn(10 if step == "call" else 9)))
        assert call is function or not (failures or cache.records())
        return results, [call(randn(8)) for _ in range(3)]

    def function(x):
        return F.dropout(x) + 1

    assert_as_eager(function, program, dynamic=True)
    assert count["replays"] == 3
