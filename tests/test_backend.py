"""torch.compile(backend="add2") returns what the uncompiled function returns."""

import gc
import logging

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import add2
from add2._backend import replayed
from support import assert_same, operators_run, run_python

pytestmark = pytest.mark.filterwarnings("error:add2")


@pytest.fixture(autouse=True)
def _fresh():
    torch._dynamo.reset()
    replayed._captures.clear()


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


def assert_all_same(actual, expected):
    for pair in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert_same(*(x.detach() for x in pair))


def test_it_is_found_by_name_and_add2_loads_no_dynamo():
    code = "import torch; print(torch.compile(lambda x: x * x + x, backend='add2')(torch.ones(1)))"
    assert run_python(code) == "tensor([2.])\n"
    assert run_python("import add2, sys; print('torch._dynamo' in sys.modules)") == "False\n"


@pytest.mark.parametrize(
    ("options", "said"), [({"mode": "max-autotune"}, "max-autotune"), ({"options": {"x": 1}}, "x")]
)
def test_an_unknown_mode_or_option(options, said):
    with pytest.raises(RuntimeError, match=f"add2: .*{said}"):
        torch.compile(torch.neg, backend="add2", **options)(torch.ones(1))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm = nn.Linear(32, 32), nn.BatchNorm1d(32)

    def forward(self, x):
        x = F.dropout(self.norm(self.up(x)) * x + x, 0.25)
        torch._dynamo.graph_break()
        return F.layer_norm(x * 1.5 - x, (32,)) * x


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("trains", [False, True])
def test_a_model_with_breaks_autocast_and_changing_shapes(mode, trains, device):
    def run(compiles):
        torch.manual_seed(0)
        model, seen = Block().to(device), []
        call = torch.compile(model, backend="add2", mode=mode) if compiles else model
        for rows in (4, 4, 4, 6, 6, 6, 4):
            with torch.set_grad_enabled(trains), torch.autocast(device, torch.bfloat16):
                seen.append(call(torch.randn(rows, 32, device=device)))
            if trains:
                seen[-1].sum().backward()
            torch.no_grad()(model.up.weight.mul_)(0.9)
        return seen, [x.grad for x in model.parameters() if trains], list(model.buffers())

    with add2.enabled(device):
        assert_all_same(run(True), run(False))
        assert add2.is_enabled(device)
    replays = mode != "default" and device == "cuda" and not trains
    assert bool(replayed._captures) <= replays and not add2.is_enabled(device)


def test_the_graph_runs_under_fuse(device):
    compiled, x = torch.compile(lambda x: x * x + x, backend="add2"), torch.ones(3, device=device)
    compiled(x)
    (kernel,) = add2._C.fuse_log(lambda: compiled(x), int).kernels
    assert kernel.operators == ["mul", "add"]


def test_a_cpu_tensor_is_not_replayed_and_the_log_says_why(hints):
    assert [replaying(torch.neg)(torch.ones(2)).sum() for _ in range(3)] == [-2] * 3
    assert len(hints) == 1 and "not a dense tensor on a GPU" in hints[0]


@pytest.mark.cuda
@torch.no_grad()
def test_results_last_and_every_change_takes_effect():
    model, x = nn.Linear(8, 8, device="cuda"), torch.randn(3, 8, device="cuda")

    def function(x, scale):
        return model(x) * scale + x

    compiled, seen = replaying(function), []
    for change in (
        lambda: None,
        lambda: model.weight.add_(1),
        lambda: setattr(model, "bias", nn.Parameter(torch.randn(8, device="cuda"))),
        lambda: model.cpu().cuda(),
    ):
        change()
        for scale in (0.5, 0.5, 0.5, 3.0, 3.0, 3.0):
            x = x + 1
            seen.append((compiled(x, scale), function(x, scale)))
        assert "aten::linear" not in operators_run(lambda x=x: compiled(x, 3.0))
    for pair in seen:
        assert_same(*pair)


@pytest.mark.cuda
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writes_arrive_and_views_stay_views(static, mode):
    def function(cache, x):
        cache[1:].add_(x * 2)
        total = cache * x[0]
        return cache[0], total, total.T

    compiled = replaying(function)
    with mode():
        for _ in range(2):
            ours, torchs = (torch.zeros(5, 3, device="cuda")[1:] for _ in range(2))
            if static:
                torch._dynamo.mark_static_address(ours)
            for _ in range(4):
                x = torch.randn(1, 3, device="cuda").expand(3, 3)
                results = compiled(ours, x)
                assert_all_same([results, ours], [function(torchs, x), torchs])
            assert results[0].data_ptr() == ours.data_ptr()
            assert results[1].data_ptr() == results[2].data_ptr() and replayed._captures


@pytest.mark.cuda
def test_arguments_that_share_memory():
    def function(a, b):
        return a.add_(1) * b

    compiled = replaying(function)
    for shares in (False, False, False, True, True):
        a = torch.ones(4, device="cuda")
        assert compiled(a, a[:] if shares else a.clone()).unique() == (4 if shares else 2)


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
        (lambda x: hidden_wait(torch.rand_like(x) * x + 1) + 1, "the capture failed"),
    ],
)
def test_what_cannot_be_captured_still_runs(function, reason, hints):
    def run(wrap):
        torch.manual_seed(0)
        results = [
            f(torch.randn(9, device="cuda"))
            for f in [wrap(function)] * 4 + [wrap(lambda x: F.dropout(x) + 1)] * 4
        ]
        torch.cuda.empty_cache()
        return results

    assert_all_same(run(lambda f: replaying(f, fullgraph=True)), run(lambda f: f))
    assert [reason in x for x in hints] == [True] and len(replayed._captures) == 1


@pytest.mark.cuda
@torch.no_grad()
def test_graphs_are_limited_and_freed_with_the_model(monkeypatch):
    monkeypatch.setattr(replayed, "MAX_GRAPHS", 8)
    model, peaks = nn.Linear(64, 64, device="cuda"), []
    compiled = replaying(model, dynamic=True)
    for _ in range(10):
        for call in range(1000):
            compiled(torch.ones(2 + call // 50, 64, device="cuda"))
        peaks.append(torch.cuda.memory_reserved())
    assert len(replayed._captures) == 8 and peaks[-1] == peaks[1]
    del model, compiled
    gc.collect()
    assert not replayed._captures
