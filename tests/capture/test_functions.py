"""add2.fuse returns what the undecorated function returns."""

import copy
import inspect
import pickle
import threading

import pytest
import torch
from torch.nn import functional as F
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import add2
from support import (
    as_eager,
    assert_same,
    kernels_run,
    operators_run,
    random,
    recording_everything,
    same_bits,
)

pytestmark = pytest.mark.filterwarnings("error:add2")


def rope(q, cos, sin):
    a, b = q.chunk(2, -1)
    return q * cos + torch.cat((-b, a), -1) * sin


def rope_in_pairs(q, cos, sin):
    return q * cos + torch.stack((-q[..., 1::2], q[..., ::2]), -1).flatten(-2) * sin


def modulate(x, scale, shift):
    return x * (1 + scale) + shift


def norm(x, weight, _):
    wide = x.float()
    return weight * (wide / wide.pow(2).mean(-1, keepdim=True)).to(x.dtype)


@add2.fuse
def gate(x, y):
    """Two operators."""
    return x * y + x


def operands(device, grad=False):
    shapes = [(2, 3, 5, 16), (5, 16), (5, 16)]
    return [random(shape, torch.bfloat16, device).requires_grad_(grad) for shape in shapes]


def with_gradients(function, inputs):
    results = tree_leaves(function(*inputs))
    seeds = [
        torch.linspace(-1, 2, x.numel(), device=x.device).view(x.shape).to(x.dtype) for x in results
    ]
    return [*results, *torch.autograd.grad(results, inputs, seeds, materialize_grads=True)]


def assert_as_eager(function, inputs):
    for pair in zip(
        *(with_gradients(f, inputs) for f in (add2.fuse(function), function)), strict=True
    ):
        assert_same(*(x.detach() for x in pair))


def kernels_of(function, device):
    """On the CPU a mean is torch's, with a kernel on either side."""
    return 2 if function is norm and device == "cpu" else 1


@pytest.mark.parametrize("function", [rope, rope_in_pairs, modulate, norm])
def test_the_usual_chains(function, device):
    fused, inputs, kernels = add2.fuse(function), operands(device), kernels_of(function, device)
    assert_same(fused(*inputs), function(*inputs))
    assert kernels_run(lambda: fused(*inputs)) == kernels
    assert f"{kernels} kernel" in fused.explain(*inputs)
    assert_as_eager(function, operands(device, grad=True))


@pytest.mark.parametrize("grad", [False, True])
def test_inference_mode_fuses_as_much_and_teaches_nothing_wrong(grad, device):
    inputs = [random((7, 13 + grad), torch.bfloat16, device).requires_grad_() for _ in range(3)]
    with torch.inference_mode(), torch.set_grad_enabled(grad):
        result = add2.fuse(norm)(*inputs)
        assert_same(result, norm(*inputs))
        assert result.is_inference() and not result.requires_grad
        assert kernels_run(lambda: add2.fuse(norm)(*inputs)) == kernels_of(norm, device)
        assert "torch: float" not in add2.fuse(norm).explain(*inputs)
    assert_as_eager(norm, inputs)


def test_the_backward_pass_is_fused_too(device):
    q, cos, sin = operands(device)
    result = add2.fuse(rope)(q.requires_grad_(), cos, sin)
    assert kernels_run(lambda: torch.autograd.grad(result, q, q.detach(), retain_graph=True)) == 1


@pytest.mark.parametrize(("rows", "kernels"), [(64, "1 kernel."), (1 << 15, "2 kernels")])
def test_a_large_write_and_its_transposed_copy_have_a_kernel_each(rows, kernels, device):
    def function(x, bias):
        return (own := x.flip(0)).add_(bias).contiguous(), own

    x, bias = random((48, rows), device=device).T, random((48,), device=device)
    as_eager(lambda fuse: fuse(function)(x, bias))
    assert kernels_run(lambda: add2.fuse(function)(x, bias)) == 1
    assert kernels in add2.fuse(function).explain(x, bias)


def test_a_write_that_is_broadcast_keeps_nothing_from_fusing(device):
    def function(x, mask):
        return x + x * mask.div_(0.5)

    x, mask = random((8, 64), device=device), random((8, 1), device=device)
    as_eager(lambda fuse: (fuse(function)(x, own := mask.clone()), own))
    assert "kernel 1: mul, add" in add2.fuse(function).explain(x, mask)


def test_sixteen_tensors_and_several_dtypes(device):
    def function(xs):
        total = sum(xs[1:], xs[0])
        return {"sum": total.half(), "sign": total > 0}

    xs = [random((50,), device=device) for _ in range(16)]
    assert all(map(same_bits, add2.fuse(function)(xs).values(), function(xs).values()))
    assert kernels_run(lambda: add2.fuse(function)(xs)) == 1


def test_a_long_program_is_split(device):
    def function(x):
        for _ in range(96):
            x = x * 0.99 + 0.1
        return x

    x = random((9,), device=device)
    assert_same(add2.fuse(function)(x), function(x))
    assert kernels_run(lambda: add2.fuse(function)(x)) == 3


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.rate = torch.nn.Parameter(torch.ones(4)), 2.0
        self.register_buffer("seen", torch.zeros(4))

    @add2.fuse
    def forward(self, x):
        before = self.seen * 1
        self.seen.add_(1)
        self.last = x * self.weight * self.rate
        return self.last + before if self.training else -self.last


def test_nothing_goes_stale_and_new_numbers_and_sizes_compile_nothing(device, monkeypatch):
    module, x = Scaled().to(device), torch.ones(5, 4, device=device)
    assert (module(x).unique().item(), module.last.unique().item()) == (2, 2)
    assert module.eval()(x).unique() == -2

    module.train()(x)
    monkeypatch.setattr(add2._runtime, "start", lambda *_: pytest.fail("compiled"))
    module.rate, module.weight = 0.5, torch.nn.Parameter(torch.full((4,), 3.0, device=device))
    assert module.train()(x).unique() == 1.5 + 3
    assert module(torch.ones(300, 4, device=device)).unique() == 1.5 + 4


def test_what_is_not_pointwise_sees_finished_tensors(device):
    def function(x, y, _):
        h = x * 2
        found = [
            h.sum().item(),
            (h + 1).tolist()[0][0][0][0],
            float((-h).max().detach()),
            len(repr((h * h).detach())),
        ]
        h = F.dropout(h @ (y * y).T, 0.5) * found[0]
        return h + torch.rand(5, device=device) * sum(found), (h - 1).cpu()

    inputs = operands(device, grad=True)
    for pair in zip(
        *(
            (torch.manual_seed(0), with_gradients(f, inputs))[1]
            for f in (add2.fuse(function), function)
        ),
        strict=True,
    ):
        assert_same(*(x.detach() for x in pair))


class Tripled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


def overwrites_what_was_read(x, y, _):
    h = x.flip(0)
    result = (h + 1) * (h + 2)
    h.add_(1)
    return result + h


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, z: Tripled.apply(x * y) * z,
        lambda x, y, z: checkpoint(modulate, x * 2, y, z, use_reentrant=False) * x,
        lambda x, y, z: (
            checkpoint(modulate, x * 2, y, z, use_reentrant=False, early_stop=False) * x
        ),
        lambda x, y, z: gate(add2.add(x * y, z), z),
        lambda x, y, z: (x * y + x * z).flip(0) * x,
        lambda x, y, z: (x * torch.no_grad()(torch.mul)(x, y), (x * z).detach() * y),
        lambda x, y, z: torch.vmap(torch.mul, (0, None))(x * 2, y) + z,
        overwrites_what_was_read,
    ],
)
def test_autograd_features_inside(function, device):
    assert_as_eager(function, operands(device, grad=True))


def without_torch_function(function):
    """As a C++ extension calls operators."""

    def call(*args):
        with torch._C.DisableTorchFunction():
            return function(*args)

    return call


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("hide", [torch.jit._script.script, without_torch_function])
def test_operators_called_from_outside_python_see_finished_tensors(hide, device):
    def product(x, y):
        return x * y

    def clear(x):
        return x.zero_()

    product, clear = hide(product), hide(clear)
    assert_as_eager(lambda x, y, z: product(x * y + x, x) * z + x, operands(device, grad=True))

    fused, x = add2.fuse(lambda x: (x * 2 + 1, clear(x))[0]), torch.ones(4, device=device)
    assert (fused(x).tolist(), x.tolist()) == ([3] * 4, [0] * 4)
    assert kernels_run(lambda: fused(x)) == 1

    rows = list(torch.ones(3, 4, device=device))
    results = add2.fuse(lambda x: product(x.add_(1) * 2, x)).foreach(rows)
    assert (torch.stack(results).unique(), torch.stack(rows).unique()) == (8, 2)


def test_setting_a_property_takes_effect_in_order(device):
    @add2.fuse
    def function(x):
        before = x * 2
        x.data = torch.zeros_like(before)
        after = x + 1
        after.requires_grad = True
        (after * before).sum().backward()
        return before, after.detach(), after.grad

    assert [y.item() for y in function(torch.ones(1, device=device))] == [2, 1, 2]


def test_autograd_features_outside(device):
    x, y = (
        torch.randn(3, dtype=torch.float64, device=device, requires_grad=True) for _ in range(2)
    )
    assert torch.autograd.gradcheck(gate, (x, y), check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(gate, (x, y))
    checkpoint(gate, x, y, use_reentrant=False).sum().backward()
    assert_same(x.grad, y.detach() + 1)
    result = gate(x, y)
    y.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_the_function_itself_runs_under_transforms_and_for_subclasses(device):
    x, y = (torch.randn(3, 4, device=device) for _ in range(2))

    class Model(torch.nn.Module):
        @add2.fuse
        def forward(self, x, y):
            return gate(x, y)

    for form in (
        torch.compile(gate, fullgraph=True, backend="aot_eager"),
        torch.compile(Model(), fullgraph=True, backend="aot_eager"),
        torch.export.export(Model(), (x, y)).module(),
        torch.vmap(gate),
        lambda x, y: gate(TwoTensor(x.clone(), y.clone()), y).a,
        torch.inference_mode()(gate),
        torch.fx.symbolic_trace(lambda x, y: gate(x, y)),
    ):
        assert_same(form(x, y), x * y + x)


def test_autocast(device):
    def function(x, y, z):
        with torch.autocast(device, torch.bfloat16):
            return (x.float() @ y.float().T).pow(2) * z[:, 0] + 1

    assert_as_eager(function, operands(device, grad=True))


@pytest.mark.parametrize("steps", [1, 64])
def test_gradients_add_up_in_order_when_a_last_use_ends_the_tape(steps, device):
    def function(x):
        y = x * x
        for _ in range(steps - 1):
            y = -y
        return y, x.cumsum(0) if steps == 1 else x * 3

    assert_as_eager(function, [random((1000,), device=device).requires_grad_()])


def test_a_clamp_that_broadcasts_its_input_has_eagers_gradients_or_error(device):
    def function(x, low, high):
        return -x.clamp(low, high)

    def outcome(f):
        try:
            return [x.tolist() for x in with_gradients(f, inputs)]
        except RuntimeError as error:  # Of torch 2.11.
            return str(error)

    inputs = [random(shape, device=device).requires_grad_() for shape in [(16,), (4, 16), (16,)]]
    assert outcome(add2.fuse(function)) == outcome(function)


def test_an_error_comes_after_the_writes_before_it(device):
    @add2.fuse
    def function(x, y):
        x.mul_(2)
        x.add_(y)

    x = torch.ones(3, device=device)
    for wrong, message in [
        (x.new_ones(2), "must match the size"),
        (x[1:2], "single memory location"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            function(x, wrong)
    assert (x.tolist(), x._version) == ([4] * 3, 2)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        function(x.requires_grad_(), x)


def test_each_number_is_converted_or_refused_as_torch_does(device):
    def function(x, mask, number):
        return (x + x).masked_fill(mask, number)

    x, fused = torch.arange(4, dtype=torch.uint8, device=device), add2.fuse(function)
    mask = x > 1
    assert kernels_run(lambda: fused(x, mask, 3)) == 1
    for number in (5, 200, 2.5, 0.0, -1):
        assert_same(fused(x, mask, number), function(x, mask, number))
    for number in (300, 300.0, -200.5):
        with pytest.raises(RuntimeError, match="overflow"):
            fused(x, mask, number)


def test_tensors_that_no_operator_makes(device):
    def function(x):
        result = x * x
        result[0], result[1, 1] = 3, 0.5
        return result + torch.zeros_like(x, requires_grad=True)

    x = random((3, 4), device=device)
    result = add2.fuse(function)(x)
    assert_same(result.detach(), function(x).detach())
    assert result.requires_grad


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_view_at_indices_that_a_tensor_holds(mode, device):
    def parts(x, at):
        views = *(x * 2).tensor_split(at), x.narrow(0, at[0], 2), x[at[1]]
        return [view * 3 for view in views]

    fused, x = add2.fuse(parts), random((9,), device=device)
    for at in torch.tensor([[2, 5], [1, 8], [6, 7]]):
        with mode():
            for actual, expected in zip(fused(x, at), parts(x, at), strict=True):
                assert_same(actual, expected)


@pytest.mark.parametrize("function", [lambda x: (x * 2).sgn(), lambda x: x.sgn() * x + x])
def test_gradients_that_torch_leaves_unallocated(function, device):
    fused, x = add2.fuse(function), random((99,), device=device).requires_grad_()
    for _ in range(2):
        results = with_gradients(fused, [x]), with_gradients(function, [x])
        for actual, expected in zip(*results, strict=True):
            assert_same(actual.clone(), expected.clone())
    assert kernels_run(lambda: fused(x)) == 1


def test_two_tensors_of_one_array():
    def function(a, b):
        a.add_(1)
        return b * 2

    array = torch.zeros(4).numpy()
    assert add2.fuse(function)(torch.from_numpy(array), torch.from_numpy(array)).tolist() == [2] * 4


def test_threads(device):
    x, results = torch.randn(100, device=device), []
    threads = [
        threading.Thread(target=lambda: results.extend(gate(x, x + i) for i in range(50)))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert torch.equal(
        torch.stack(results).sort(0)[0][::4],
        torch.stack([x * (x + i) + x for i in range(50)]).sort(0)[0],
    )


@pytest.mark.cuda
@pytest.mark.parametrize("warm", [False, True])
def test_cuda_graph(warm):
    x, graph = torch.ones(7 + warm, device="cuda"), torch.cuda.CUDAGraph()
    if warm:
        gate(x, x)
    with torch.cuda.graph(graph):
        ran = operators_run(lambda: x.copy_(gate(x, x))) if warm else x.copy_(gate(x, x))
    graph.replay()
    graph.replay()
    assert x.unique() == 6 and (not warm or "add2::fuse" in ran)


def test_it_passes_for_the_function():
    assert pickle.loads(pickle.dumps(gate)) is copy.deepcopy(gate) is gate
    assert (gate.__doc__, list(inspect.signature(gate).parameters)) == (
        "Two operators.",
        ["x", "y"],
    )
    assert list(inspect.signature(Scaled().forward).parameters) == ["x"]
    assert pickle.loads(pickle.dumps(add2.fuse(modulate)))(1, 2, shift=3) == 6


def test_explain(device):
    x, weight, _ = operands(device)
    text = add2.fuse(lambda: (x.float().pow(2).cumsum(-1) + 1) * weight - 1).explain()
    assert (
        "kernel 2: _to_copy, pow" in text
        and "torch: cumsum, since add2 has no kernel for it" in text
    )
    before = x.clone()
    assert "move 1,920 bytes, against 3,840 in eager" in add2.fuse(
        lambda x: x.mul_(2).add_(1)
    ).explain(x)
    assert torch.equal(x, before)


def test_explain_copies_its_arguments_deeply_and_counts_every_layer(device):
    class Cache:
        def __init__(self):
            self.items = [torch.ones(8, device=device, requires_grad=True) * 1]

    def layers(x, cache):
        for _ in range(30):
            x = (x * cache.items[0] + 1).flip(0)
        cache.items.append(torch.randperm(4, device=device))

    cache, state = Cache(), torch.get_rng_state()
    lines = add2.fuse(layers).explain(torch.ones(8, device=device), cache).splitlines()
    assert len(cache.items) == 1 and torch.equal(state, torch.get_rng_state())
    assert lines[0].startswith("kernel 1: mul, add (2 in, 1 out, 30 times, saves 1,920 bytes)")
    assert lines[0].endswith(f"at test_functions.py:{layers.__code__.co_firstlineno + 2}")
    assert lines[1:] == [
        "torch: flip x30, randperm, since add2 has no kernel for it",
        "1 kernel. The recorded calls move 2,880 bytes, against 4,800 in eager.",
    ]


def test_a_bound_method_keeps_its_parts():
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], 1.0)
    optimizer.step = add2.fuse(optimizer.step)
    schedule, weight.grad = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), torch.ones(2)
    for _ in range(2):
        optimizer.step()
        schedule.step()
    assert weight.tolist() == [-0.5] * 2


def test_in_a_class_only_what_python_binds_gets_self():
    class Activations:
        built_in = add2.fuse(torch.neg)
        static = add2.fuse(staticmethod(lambda x: -x))
        bound = add2.fuse(torch.nn.Identity().forward)
        method = add2.fuse(lambda self, x: -x)

    own, x = Activations(), torch.ones(1)
    assert [own.built_in(x), own.static(x), -own.bound(x), own.method(x)] == [-x] * 4


def test_add2s_own_operators_inside(device):
    gated = add2.elementwise("x * sigmoid(y)", inputs=("x", "y"))

    def function(x, y, _):
        before = x * x + x
        add2.add_(x, y)
        add2.foreach_add_([x], [before])
        return add2.add_squares(before * 2, y) * gated(x * 3, y) + add2.sigmoid(x + y)

    inputs = operands(device)
    assert_same(*(f(*map(torch.clone, inputs)) for f in (add2.fuse(function), function)))


def test_a_sum_and_its_copy_in_another_layout_are_two_calls_of_torchs(device):
    def function(a, b):
        total = a.mT + b
        return total, total.contiguous()

    inputs = random((6, 5), device=device), random((6,), device=device)
    for pair in zip(add2.fuse(function)(*inputs), function(*inputs), strict=True):
        assert_same(*pair)
    assert "add, clone, since there is nothing to fuse" in add2.fuse(function).explain(*inputs)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.int64])
def test_a_cpu_tensor_without_dimensions_counts_as_its_number(dtype):
    def function(x, scale):
        result = (x / (scale * 3) + scale) * scale
        scale.add_(1)
        return result.sub_(scale), x[0] * scale

    def program(fuse):
        x, scale = random((999,), torch.bfloat16, "cuda"), torch.tensor(2.7).to(dtype)
        return fuse(function)(x, scale), scale

    as_eager(program)
    x = random((999,), torch.bfloat16, "cuda")
    assert "div, add, mul, sub_" in add2.fuse(function).explain(x, torch.ones((), dtype=dtype))


@pytest.mark.cuda
@pytest.mark.parametrize("side", [600, 601])
def test_a_transposed_mask_beside_float64_passes_its_check(side):
    mask, x = (
        random((side, side), torch.bool, "cuda").T,
        random((side, side), torch.float64, "cuda"),
    )
    function = add2.fuse(lambda: torch.where(mask, x, 2).contiguous() * x)
    assert kernels_run(function) == 1
    assert_same(function(), function.__wrapped__())


def test_operators_that_never_fuse_are_skipped_and_then_retried_together():
    """Retrying them in different calls would make ever new mixes of fused and unfused operators."""

    @add2.fuse
    def function(x):
        for _ in range(40):
            x = (x + 1).flip(0)
        return x

    def recorded():
        assert function(torch.zeros(4)).tolist() == [40] * 4
        return add2._C.fuse_totals(True).operators

    with recording_everything():
        add2._C.fuse_totals(True)
        counts = [recorded() for _ in range(70)]
    # The first few operators of a call are always recorded.
    assert set(counts) == {40, 8} and counts[:3] == [40, 40, 8] and counts.count(40) == 3
