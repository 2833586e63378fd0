"""Every operator works wherever torch's own do."""

import copy
import inspect
import os
import pickle
import pydoc
import threading
import warnings

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import add2
from support import assert_same, operators_run, run_python
from tables import LAYOUTS, each_operator, operands_for


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def gradients(function, operands):
    return torch.autograd.grad(function(*operands).square().sum(), operands)


@each_operator
def test_compile_with_dynamic_shapes(op, device):
    compiled = torch.compile(lambda *xs: op.function(*xs) * 2, fullgraph=True, dynamic=True)
    for shape, stance in [((3, 4), "default"), ((5, 7), "fail_on_recompile")]:
        operands = op.samples(device, shape, requires_grad=True)
        with torch.compiler.set_stance(stance):
            assert_close(
                gradients(compiled, operands),
                gradients(lambda *xs: op.reference(*xs) * 2, operands),
            )


@each_operator
def test_the_compiler_sees_only_operators_that_it_can_fuse(op):
    from torch._dynamo.backends.common import aot_autograd

    graphs = []
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph) or graph)
    operands, out = op.samples("cpu"), torch.zeros(3, 4, dtype=torch.float64)

    def function(out, *xs):
        return op.function(*xs, out=out) if op.has_out else out.copy_(op.function(*xs))

    torch.compile(function, backend=backend, fullgraph=True)(out, *operands)
    assert_close(out, op.reference(*operands))
    assert len(graphs) == 1 and "add2" not in graphs[0].code


def test_compile_mutating_calls(device):
    def function(c, a, b):
        add2.add_(a, b, alpha=2)
        add2.add_(b, 1)
        add2.torch_launch_add2(c, a, b, 2)
        add2.foreach_add_([a], [c], alpha=3)
        add2.foreach_lerp_([b], [a], 0.25)
        add2.foreach_lerp_([a], [b], c[0])
        return add2.Sigmoid()(add2.Add()(a, 0.5))

    eager = [torch.randn(5, device=device) for _ in range(3)]
    traced = [x.clone() for x in eager]
    assert_close(
        torch.compile(function, fullgraph=True, backend="aot_eager")(*traced), function(*eager)
    )
    assert_close(traced, eager)


@pytest.mark.cuda
@each_operator
def test_reduce_overhead(op):
    compiled = torch.compile(op.function, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        operands = op.samples("cuda")
        assert_close(compiled(*operands), op.reference(*operands))


@each_operator
@pytest.mark.parametrize("strict", [False, True])
def test_export(op, strict):
    class Model(torch.nn.Module):
        def forward(self, operands):
            return op.function(*operands)

    program = torch.export.export(Model(), (op.samples("cpu"),), strict=strict)
    operands = op.samples("cpu")
    for exported in (program, program.run_decompositions()):
        assert_close(exported.module()(operands), op.reference(*operands))


@each_operator
def test_symbolic_tracing(op):
    operands = op.samples("cpu")
    traced = torch.fx.symbolic_trace(lambda xs: op.function(*(xs[i] for i in range(len(operands)))))
    assert_close(traced(operands), op.reference(*operands))


@each_operator
def test_fake_and_meta_tensors_get_the_real_strides(op, device):
    for layout in LAYOUTS:
        operands = operands_for(op, layout, torch.float32, device)
        real = op.function(*operands)
        with FakeTensorMode() as mode:
            fake = op.function(*map(mode.from_tensor, operands))
        meta = op.function(
            *(torch.empty_strided(x.shape, x.stride(), device="meta") for x in operands)
        )
        assert (
            (fake.shape, fake.dtype, fake.device)
            == (meta.shape, meta.dtype, real.device)
            == (real.shape, real.dtype, real.device)
        )
        assert real.numel() < 2 or fake.stride() == meta.stride() == real.stride(), layout


@each_operator
def test_opcheck(op, device):
    packet = getattr(torch.ops.add2, op.name)
    assert set(
        torch.library.opcheck(packet.default, op.samples(device, requires_grad=True)).values()
    ) == {"SUCCESS"}
    out = torch.zeros(3, 4, dtype=torch.float64, device=device)
    torch.library.opcheck(packet.out, op.samples(device), {"out": out})


def test_opcheck_the_other_operators(device):
    ops = torch.ops.add2
    a, b, c = (torch.randn(4, device=device) for _ in range(3))
    for operator, arguments in [
        (ops.add.Scalar, (a, 1.5)),
        (ops.add_.default, (a, b)),
        (ops.add_.Scalar, (a, 1.5)),
        (ops.torch_launch_add2.default, (c, a, b, 3)),
        (ops.foreach_add_.default, ([a], [b.bfloat16()])),
        (ops.foreach_lerp_.default, ([a], [b.bfloat16()], 0.3)),
        (ops.foreach_lerp_.Tensor, ([a], [b], torch.tensor(0.3, device=device))),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@each_operator
@pytest.mark.parametrize("registered", [False, True])
def test_torch_func(op, registered, device):
    function = getattr(torch.ops.add2, op.name) if registered else op.function
    first, *rest = operands = op.samples(device)
    transforms = [
        lambda f: torch.vmap(f, (1, *[None] * len(rest)))(torch.stack([first, -first], 1), *rest),
        lambda f: torch.func.grad(lambda *xs: f(*xs).sum())(*operands),
        lambda f: torch.func.jvp(f, tuple(operands), tuple(operands)),
        lambda f: torch.func.jacfwd(f)(*operands),
        lambda f: torch.func.functionalize(f)(*operands),
    ]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "There is a performance drop")
        for transform in transforms:
            assert_close(transform(function), transform(op.reference))


def test_forward_mode_in_place():
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(3), torch.full((3,), 5.0))
        assert (
            forward_ad.unpack_dual(add2.add_(torch.ones(3), dual, alpha=2)).tangent.tolist()
            == [10] * 3
        )


def test_autocast(device):
    linear, x = (
        torch.nn.Linear(4, 4, device=device),
        torch.randn(2, 4, device=device, requires_grad=True),
    )
    with torch.autocast(device, torch.bfloat16):
        hidden = linear(x)
        result = add2.add(hidden, x)
    assert_same(result, hidden + x)
    assert [grad.dtype for grad in torch.autograd.grad(result.sum(), [hidden, x])] == [
        torch.bfloat16,
        torch.float32,
    ]


@each_operator
def test_ordinary_contexts_keep_our_kernel(op, device):
    operands = op.samples(device, requires_grad=True)
    for context in (
        torch.inference_mode,
        lambda: torch.autocast(device, torch.bfloat16),
        lambda: torch.device(device),
    ):
        with context():
            ran = operators_run(lambda: op.function(*operands))
            op.check(op.function(*operands), operands)
        assert f"add2::{op.name}" in ran and not any(name.startswith("aten::") for name in ran)


@each_operator
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(op, reentrant, device):
    operands = op.samples(device, requires_grad=True)
    checkpoint(op.function, *operands, use_reentrant=reentrant).square().sum().backward()
    assert_close(tuple(x.grad for x in operands), gradients(op.reference, operands))


@each_operator
def test_modes_see_the_call(op, device):
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **kwargs or {})

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **kwargs or {})

    operands = op.samples(device)
    for mode in (Functions, Operators):
        seen.clear()
        with mode():
            result = op.function(*operands)
        assert any(op.name.split("_")[0] in name or "add" in name for name in seen)
        assert_close(result, op.reference(*operands))


@each_operator
def test_subclasses(op, device):
    class Tagged(torch.Tensor):
        pass

    operands = op.samples(device)
    tagged = op.function(*(x.as_subclass(Tagged) for x in operands))
    assert type(tagged) is Tagged
    assert_close(tagged.as_subclass(torch.Tensor), op.reference(*operands))
    wrapped = op.function(*(TwoTensor(x, -x) for x in operands))
    assert_close(
        (wrapped.a, wrapped.b), (op.reference(*operands), op.reference(*(-x for x in operands)))
    )


@each_operator
def test_tensors_that_only_look_plain(op, device):
    *rest, last = op.samples(device)
    for odd in (
        torch._neg_view(last),
        torch._efficientzerotensor(last.shape, dtype=last.dtype, device=device),
    ):
        assert_close(op.function(*rest, odd).clone(), op.reference(*rest, odd.clone()))


@pytest.mark.filterwarnings("ignore")
def test_what_only_torch_can_add(device):
    dense = torch.eye(3, device=device)
    z = torch.randn(3, dtype=torch.complex64, device=device)
    assert_same(add2.add(z.conj(), z), z.conj() + z)
    for a, b in [
        (dense, dense.to_sparse()),
        (dense.to_sparse(), dense.to_sparse()),
        (dense.to_sparse_csr(),) * 2,
    ]:
        assert_close(add2.add(a, b, alpha=2), torch.add(a, b, alpha=2))
    assert_same(add2.add(dense.to(torch.uint16), dense), dense.to(torch.uint16) + dense)
    nested = torch.nested.nested_tensor([dense, dense[:1]])
    assert_close(add2.add(nested, nested).unbind(), (2 * dense, 2 * dense[:1]))


def test_copy_on_write_is_honoured(device):
    original = torch.ones(4, device=device)
    lazy = original._lazy_clone()
    add2.add_(lazy, original)
    assert (original.tolist(), lazy.tolist()) == ([1] * 4, [2] * 4)


@each_operator
def test_threads(op, device):
    operands, results = op.samples(device, (300, 400)), []
    expected = op.function(*operands).cpu()

    def work():
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            results.extend(torch.equal(op.function(*operands).cpu(), expected) for _ in range(20))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 80


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    code = """
        import os, signal, numpy as np, torch, add2
        torch.set_num_threads(2)
        x = np.ones(2**20)
        add2.add(x, x)
        if (child := os.fork()) == 0:
            signal.alarm(20)
            os._exit(int(add2.add(x, x)[-1]))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_python(code) == "2\n"


def test_small_stacks(device):
    code = """
        import sys, threading, torch, add2
        a = torch.randn(300, 300, device=sys.argv[1])
        def work():
            add2.foreach_add_([a.clone()], [a])
            with add2.enabled(a.device):
                print(torch.equal(add2.add(a, a.T), a + a.T))
        threading.stack_size(128 << 10)
        threading.Thread(target=work).start()
    """
    assert run_python(code, device) == "True\n"


@each_operator
def test_compiled_autograd(op):
    operands = op.samples("cpu", requires_grad=True)
    loss = op.function(*operands).square().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    assert_close(tuple(x.grad for x in operands), gradients(op.reference, operands))


def test_modules_survive_pickle_and_deepcopy():
    x = torch.randn(3)
    for clone in (copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))):
        assert_same(clone(add2.Add())(x, x), x + x)
        assert_same(clone(add2.Sigmoid())(x), add2.sigmoid(x))


def test_import_is_light_and_changes_nothing():
    code = """
        import sys, torch
        table, before = torch._C._dispatch_dump("aten::add.Tensor"), set(sys.modules)
        import add2
        assert table == torch._C._dispatch_dump("aten::add.Tensor")
        assert not torch.cuda.is_initialized()
        heavy = ("torch.", "setuptools", "sympy")
        print(*(name for name in set(sys.modules) - before if name.startswith(heavy)))
    """
    assert run_python(code).split() == []


@pytest.mark.parametrize("function", [add2.add, add2.add_], ids=["add", "add_"])
def test_the_shortcuts_pass_for_functions(function):
    assert pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function
    assert list(inspect.signature(function).parameters)[:3] == ["input", "other", "alpha"]
    assert "alpha * other" in pydoc.render_doc(function)
    for form in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        assert form(torch.ones(1), torch.ones(1), alpha=2) == 3
        assert form(other=torch.ones(1), input=torch.ones(1)) == 2
    with pytest.raises(TypeError, match="beta"):
        function(torch.ones(1), 1, beta=2)
    with pytest.raises(TypeError, match="positional"):
        function(torch.ones(1), 1, 2)
