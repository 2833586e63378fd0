"""torch.compile(backend="add2") runs the operators that the uncompiled function runs.

replay/test_replay_backend.py has the CUDA graphs of the mode "reduce-overhead".
"""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import EagerAndRecordGraphs
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import add2
from add2._backend import compile_graph
from add2._replay.capture import Capture
from support import assert_same, run_python

pytestmark = pytest.mark.filterwarnings("error:add2")


@pytest.fixture(autouse=True)
def _fresh():
    torch._dynamo.reset()


def assert_all_same(actual, expected):
    for pair in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert_same(*(x.detach() for x in pair))


def test_it_is_found_by_name_and_its_first_trace_keeps_operators_whole():
    code = """
        import torch
        a, b, c = torch.randn(3, 999)
        f = lambda a: torch.addcdiv(a, b, c, value=0.3).addcmul_(b, c, value=0.7)
        print(torch.equal(torch.compile(f, backend="add2", fullgraph=True)(a), f(a)))
    """
    assert run_python(code) == "True\n"


def test_add2_loads_no_dynamo():
    assert run_python("import add2, sys; print('torch._dynamo' in sys.modules)") == "False\n"


@pytest.mark.parametrize(
    ("options", "said"), [({"mode": "max-autotune"}, "max-autotune"), ({"options": {"x": 1}}, "x")]
)
def test_an_unknown_mode_or_option(options, said):
    with pytest.raises(RuntimeError, match=f"add2: .*{said}"):
        torch.compile(torch.neg, backend="add2", **options)(torch.ones(1))


def test_a_region_may_have_a_name():
    graph = torch.fx.symbolic_trace(lambda x: -x)
    assert compile_graph(graph, [torch.ones(1)], name="negation")(torch.ones(1)) == -1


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
def test_a_model_with_breaks_autocast_and_changing_shapes(mode, trains, device, monkeypatch):
    replayed, launch = [], Capture.launch
    monkeypatch.setattr(Capture, "launch", lambda *args: replayed.append(args[0]) or launch(*args))
    monkeypatch.setattr("add2._replay.recording.is_only_thread", lambda: True)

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
    assert not add2.is_enabled(device)
    # Both sides of the break, at both shapes.
    assert len(set(replayed)) == (4 if mode != "default" and device == "cuda" else 0)


def test_the_graph_runs_under_fuse(device):
    compiled, x = torch.compile(lambda x: x * x + x, backend="add2"), torch.ones(3, device=device)
    compiled(x)
    (kernel,) = add2._C.fuse_log(lambda: compiled(x)).kernels
    assert kernel.operators == ["mul", "add"]


@pytest.mark.parametrize("name", ["cond", "flex_attention"])
def test_higher_order_operators_run(name):
    """A user's Triton kernel is one too: replay/test_replay_backend.py runs that."""

    def function(x):
        if name == "cond":
            return torch.cond(x.sum() > 0, lambda x: x * x + x, lambda x: x * 2 - x, (x * 3,)) + 1
        return flex_attention(x * 2, x, x) + 1

    x = torch.randn(1, 2, 16, 16)
    assert_same(torch.compile(function, backend="add2", fullgraph=True)(x), function(x))


REWRITTEN = {
    "add_": lambda a, b, c, s: a.add_(b, alpha=s),
    "Tensor.add_": lambda a, b, c, s: torch.Tensor.add_(a, b, alpha=s),
    "addcmul_": lambda a, b, c, s: a.addcmul_(b, c, value=s),
    "addcmul_ by keywords": lambda a, b, c, s: a.addcmul_(tensor1=b, tensor2=c, value=s),
    "addcdiv_": lambda a, b, c, s: a.addcdiv_(b, c, value=s),
    "addcdiv": lambda a, b, c, s: torch.addcdiv(a, b, c, value=s),
    "_foreach_lerp_": lambda a, b, c, s: (torch._foreach_lerp_([a, c], [b, b], s), a)[1],
    "_foreach_pow": lambda a, b, c, s: torch._foreach_pow(s, [a, b]),
    "full": lambda a, b, c, s: torch.full((3,), s, device=a.device),
    "tensor": lambda a, b, c, s: torch.tensor([s, 1]),
    "the user's own product": lambda a, b, c, s: a.add_(b * s),
}


@pytest.mark.parametrize("name", REWRITTEN)
@pytest.mark.parametrize("kind", ["float", "tensor"])
def test_operators_are_not_rewritten(name, kind, device):
    """The float changes more often than Dynamo would compile again for it."""
    function = REWRITTEN[name]
    compiled = torch.compile(function, backend="add2", fullgraph=True)
    for dtype in (torch.float32, torch.bfloat16):
        for step in range(10):
            scalar = 0.3 + step / 17
            scalar = scalar if kind == "float" else torch.tensor(scalar, device=device)
            ours = [torch.randn(999, dtype=dtype, device=device) for _ in range(3)]
            eager = [x.clone() for x in ours]
            assert_all_same([compiled(*ours, scalar), ours], [function(*eager, scalar), eager])


@pytest.mark.parametrize("value", [True, 2**40 + 1, 0.1, 1j])
def test_full_takes_its_dtype_from_a_tensor_as_eager_does(value):
    def function(x):
        filled = torch.full((2,), fill_value=x)
        return filled, filled.new_ones(1, dtype=filled.dtype)

    x = torch.tensor(value)
    assert_all_same(torch.compile(function, backend="add2", fullgraph=True)(x), function(x))


def test_operators_stay_whole_in_a_subgraph_and_in_gradients():
    def function(a, b, s):
        inner = lambda a: torch.addcdiv(a, b, a, value=s).addcmul_(a, b, value=0.7)  # noqa: E731
        return checkpoint(inner, a, use_reentrant=False)

    def run(call):
        result = call(a, b, torch.tensor(0.3))
        return result, torch.autograd.grad(result.sum(), (a, b))

    a, b = (torch.randn(999, requires_grad=True) for _ in range(2))
    assert_all_same(run(torch.compile(function, backend="add2", fullgraph=True)), run(function))


def test_other_back_ends_still_get_dynamos_rewrites():
    def function(a):
        return torch.addcdiv(a, a, a, value=0.3).addcdiv_(a, a, value=0.3)

    other = EagerAndRecordGraphs()
    for backend in ("add2", other):
        torch.compile(function, backend=backend)(torch.ones(3))
    (graph,) = other.graphs
    assert not any("addcdiv" in str(node.target) for node in graph.graph.nodes)


@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimizer_takes_eagers_steps_and_other_back_ends_still_compile_it(foreach, device):
    def run(backend):
        torch.manual_seed(0)
        weight = nn.Parameter(torch.randn(999, device=device))
        optimizer = torch.optim.AdamW([weight], foreach=foreach)

        def step():
            weight.grad = weight.detach() * 0.3 + 1
            optimizer.step()

        for _ in range(3):
            (torch.compile(step, backend=backend) if backend else step)()
        return weight

    assert_all_same(run("add2"), run(None))
    other = EagerAndRecordGraphs()
    run(other)
    assert any("sqrt" in graph.code for graph in other.graphs)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_with_the_same_dropout(reentrant, fullgraph, device):
    def function(x):
        return checkpoint(lambda x: F.dropout(x.sin()).sin(), x * 2, use_reentrant=reentrant)

    def outcome(f):
        torch.manual_seed(0)
        x, saved = torch.ones(99, device=device, requires_grad=True), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            result = f(x)
        result.sum().backward()
        return result, x.grad, torch.rand(3, device=device), torch.tensor(len(saved))

    compiled = torch.compile(function, backend="add2", fullgraph=fullgraph)
    assert_all_same(outcome(compiled), outcome(function))


def test_the_second_derivative_of_a_custom_function_is_eagers_or_an_error():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return grad * 2 * ctx.saved_tensors[0]

    def penalty_gradient(fullgraph):
        torch._dynamo.reset()
        x = torch.tensor(3.0, requires_grad=True)
        f = torch.compile(lambda x: Square.apply(x), backend="add2", fullgraph=fullgraph)
        assert torch.autograd.grad(f(x), x)[0] == 6
        (first,) = torch.autograd.grad(f(x), x, create_graph=True)
        return torch.autograd.grad(first * first + x, x)[0]

    assert penalty_gradient(fullgraph=False) == 25
    with pytest.raises(RuntimeError, match="no second derivative"):
        penalty_gradient(fullgraph=True)


def test_an_error_leaves_the_contexts_that_the_graph_entered():
    @torch.compile(backend="add2")
    def function(x, index):
        with torch.no_grad(), torch.autocast("cpu"):
            return x.index_select(0, index) * 2

    with pytest.raises(IndexError):
        function(torch.ones(3), torch.tensor([9]))
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_an_averaged_model_is_compiled():
    model = torch.optim.swa_utils.AveragedModel(nn.Linear(32, 2))
    assert_all_same(
        torch.compile(model, backend="add2", fullgraph=True)(x := torch.ones(2, 32)), model(x)
    )
