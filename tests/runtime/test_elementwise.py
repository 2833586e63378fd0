"""add2.elementwise: values, derivatives, torch's features, errors and the cache."""

import copy
import itertools
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import tensor as T
from torch.testing import assert_close

import add2
from support import FLOATS, ROOT, label, operators_run, random, run_python, same_bits
from tables import LAYOUTS

swiglu = add2.elementwise("x * sigmoid(x) * y", inputs=("x", "y"))
mul = add2.elementwise("x * y", inputs=("x", "y"))


def reference(x, y):
    return x * torch.sigmoid(x) * y


def value_and_gradients(function, operands):
    leaves = [x.detach().requires_grad_() for x in operands]
    result = function(*leaves)
    return result, *torch.autograd.grad(result.sum(), leaves)


def doubles(device, *shapes):
    return [
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
        for shape in shapes
    ]


@pytest.mark.parametrize("dtype", FLOATS, ids=label)
@pytest.mark.slow
def test_every_layout(dtype, device):
    for layout, make in LAYOUTS.items():
        x, y = make(lambda *shape: random(shape, dtype, device))
        assert_close(swiglu(x, y), reference(x.double(), y.double()).to(dtype), msg=layout)
        if x.shape == y.shape:
            expected = value_and_gradients(reference, [x.double(), y.double()])
            assert_close(
                value_and_gradients(swiglu, [x, y]), [t.to(dtype) for t in expected], msg=layout
            )


def test_promotion_and_numbers(device):
    x = torch.randn(5, device=device)
    for y in (x.bfloat16(), x.long(), 0.3, torch.tensor(0.3)):
        assert_close(swiglu(x, y), reference(x, y))
    assert_close(swiglu(x.long(), 2), reference(x.long(), 2))


def test_numbers_follow_torchs_rules(device):
    compiled = torch.compile(mul, fullgraph=True, backend="aot_eager")
    with torch.device(device):
        tensors = [
            T([0.01], dtype=torch.float16),
            T(3, dtype=torch.float16),
            T([3]),
            T([0.1]).double(),
        ]
    for x, number in itertools.product(tensors, [65536.0, 0.1, 3, np.float32(1.5), np.int64(2)]):
        torch.compiler.reset()
        expected = x * number if x.is_floating_point() else x * float(number)
        for function in (mul, compiled, torch.vmap(mul, (0, None)) if x.dim() else mul):
            assert same_bits(function(x, number), expected), (x, number)


def test_a_number_that_changes_compiles_twice(device):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda x, rate: mul(x, rate), fullgraph=True, backend=counter)
    x = torch.randn(5, device=device)
    assert all(same_bits(compiled(x, 0.1 * i + 0.05), x * (0.1 * i + 0.05)) for i in range(12))
    assert counter.frame_count == 2


def test_a_number_that_is_saved_keeps_its_value(device):
    x = torch.ones(2, device=device, requires_grad=True)
    first, second = mul(x, 2.0), mul(x, 5.0)
    with torch.autograd.graph.save_on_cpu():
        third = mul(x.half() / 100, 65536.0)
    assert [torch.autograd.grad(y.sum(), x)[0][0].item() for y in (first, second)] == [2, 5]
    assert torch.autograd.grad(third, x, torch.full_like(third, 0.5))[0][0].item() == 327.75


def test_a_flat_side_has_no_slope(device):
    x = torch.tensor([-1.0, 4.0], device=device)
    for text in ("max(x, 0)", "relu(x)", "fmax(0, x)", "clamp(x, 0, 9)", "(x > 0 ? x : 0)"):
        operator = add2.elementwise(f"sqrt({text}) + sqrt(floor(x) - floor(x))", inputs=("x",))
        assert value_and_gradients(operator, [x])[1].tolist() == [0, 0.25], text


def test_an_input_without_a_tangent_does_not_count(device):
    power = add2.elementwise("pow(x, p)", inputs=("x", "p"))
    x = torch.tensor([-3.0], device=device)
    for p in (2.0, torch.tensor(2.0, device=device)):
        assert torch.func.jvp(lambda x, p=p: power(x, p), (x,), (torch.ones_like(x),))[1] == -6


def test_only_needed_gradients_are_computed_and_one_broadcast_at_a_time(device):
    modulate = add2.elementwise("x * (1 + scale) + shift", inputs=("x", "scale", "shift"))

    def full_size_tensors_alive(function, needs):
        shapes = [(4, 512, 256), (4, 1, 256), (4, 1, 256)]
        leaves = [
            torch.randn(s, device=device, requires_grad=n)
            for s, n in zip(shapes, needs, strict=True)
        ]
        result = function(*leaves)
        grad = torch.ones_like(result)
        with torch.profiler.profile(profile_memory=True) as profile:
            torch.autograd.grad(result, [x for x in leaves if x.requires_grad], grad)
        events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
        sizes = (e.nbytes() for e in sorted(events, key=lambda e: e.start_ns()))
        return round(max(itertools.accumulate(sizes)) / result.nbytes)

    for needs in [(True, True, True), (True, False, False), (False, True, True)]:
        eager = full_size_tensors_alive(lambda x, scale, shift: x * (1 + scale) + shift, needs)
        assert full_size_tensors_alive(modulate, needs) == 1 <= eager


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        *((text, "integers") for text in ("pow(x, 1/3)", "-1/2 * x", "x + (1 + 2) / 4", "2*1/3")),
        ("x // y", "comment"),
        ("0 < x < 1", "chained"),
        ("x + y, x - y", "tuple"),
        ("(x, y)", "tuple"),
    ],
)
def test_python_written_as_cpp_is_pointed_out(expression, cause):
    with pytest.warns(UserWarning, match=cause):
        add2.elementwise(expression, inputs=("x", "y"))


@pytest.mark.filterwarnings("error")
def test_ordinary_cpp_is_not():
    texts = ["x * 1/3", "x / 2 / 3", "1.0/3 + 1/3.f + 1e-3/2 + 4/2", "1/(1 + x)", "0 < x && x < 1"]
    texts += ["x < y ? x < 0 : y < 0", "std::max(x, y) /* a // b, c */", "(x < 0) == (y < 0)"]
    for text in texts:
        add2.elementwise(text, inputs=("x", "y"))


def test_the_profiler_shows_the_name():
    named = add2.elementwise("x * y", inputs=("x", "y"), name="product")
    assert operators_run(lambda: named(torch.ones(()), 2.0))[-1] == "add2::product"


def test_a_program_exported_before_numbers_were_marked_still_runs():
    operator = torch.ops.add2.elementwise_622c8f3a33f2
    assert operator(torch.full((1,), 3.0), torch.tensor(2.0)) == 6


def test_an_infinite_slope_does_not_reach_other_inputs():
    operator = add2.elementwise("sqrt(x) * y + z", inputs=("x", "y", "z", "unused"))
    gradients = value_and_gradients(operator, [torch.zeros(1), *torch.ones(3, 1)])[1:]
    assert [g.item() for g in gradients] == [torch.inf, 0, 1, 0]


def test_the_most_inputs(device):
    operator = add2.elementwise("a + b * c - d * e + f * g", inputs=tuple("abcdefg"))
    operands = [torch.randn(768, 768, device=device).transpose(0, i % 2) for i in range(7)]
    expected = value_and_gradients(lambda a, b, c, d, e, f, g: a + b * c - d * e + f * g, operands)
    assert_close(value_and_gradients(operator, operands), expected)


def test_first_derivatives_only(device):
    operands = doubles(device, (3, 4), (4,))
    assert torch.autograd.gradcheck(swiglu, operands, check_forward_ad=True)
    (first,) = torch.autograd.grad(swiglu(*operands).sum(), operands[0], create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        first.sum().backward()


def test_compile_export_and_opcheck(device):
    compiled = torch.compile(
        lambda x, y: swiglu(x, y) * swiglu(x, 2.0), fullgraph=True, dynamic=True
    )
    for shape in [(3, 4), (5, 6)]:
        x, y = doubles(device, shape, shape[:1])
        expected = value_and_gradients(lambda x, y: reference(x, y) * reference(x, 2), [x.T, y])
        assert_close(value_and_gradients(compiled, [x.T, y]), expected)

    class Model(torch.nn.Module):
        def forward(self, x):
            return swiglu(x, x)

    assert_close(torch.export.export(Model(), (x,)).module()(x), reference(x, x))
    torch.library.opcheck(swiglu._registration.forward_op, (x.T.detach().requires_grad_(), y))


def test_torch_func_and_meta_tensors(device):
    x, y = doubles(device, (3, 4), (5, 4))
    for transform in (
        lambda f: torch.vmap(f, (None, 0))(x, y),
        lambda f: torch.vmap(torch.func.grad(lambda x, y: f(x, y).sum()), (None, 0))(x, y),
        lambda f: torch.func.jacfwd(f, (0, 1))(x, y[0]),
        lambda f: f(x.to("meta"), y[0].to("meta")).shape,
        lambda f: f(torch._neg_view(x), y[0]),
        lambda f: torch.fx.symbolic_trace(lambda x, y: f(x, y))(x, y[0]),
    ):
        assert_close(transform(swiglu), transform(reference))


def test_pickle_and_deepcopy():
    assert pickle.loads(pickle.dumps(swiglu)) is swiglu is copy.deepcopy(swiglu)


@pytest.mark.parametrize(
    "inputs", [(), ("x", "x"), ("1x",), ("int",), ("x); system(",), tuple("abcdefgh")]
)
def test_names_are_validated(inputs):
    with pytest.raises(ValueError, match="`inputs`"):
        add2.elementwise("x", inputs=inputs)
    with pytest.raises(ValueError, match="`name`"):
        add2.elementwise("x", inputs=("x",), name="../x")


def test_bad_calls(device):
    x = torch.ones(3, device=device)
    with pytest.raises(TypeError, match="takes 2 inputs"):
        swiglu(x)
    with pytest.raises(TypeError, match="`y` must be a Tensor"):
        swiglu(x, "text")
    with pytest.raises(RuntimeError, match=r"`x` \(3\) must match the size of tensor `y` \(2\)"):
        swiglu(x, x[:2])
    with pytest.raises(RuntimeError, match="`y` must be a real"):
        swiglu(x, x * 1j)


@pytest.mark.parametrize(
    ("expression", "shown"), [("x * sigmod(x)", "sigmod"), ("x +", "expected"), ("x ** 2", "pow")]
)
def test_a_wrong_expression_shows_the_compilers_line(expression, shown, device):
    with pytest.raises(RuntimeError, match=f"<expression>.*error.*{shown}") as error:
        add2.elementwise(expression, inputs=("x",))(torch.ones(1, device=device))
    assert len(str(error.value).splitlines()) <= 4


def test_an_input_named_as_a_macro_is_explained(device):
    with pytest.raises(RuntimeError, match="`NAN` has the name of a C macro"):
        add2.elementwise("NAN + 1", inputs=("NAN",))(torch.ones(1, device=device))


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match="no-such-compiler"):
        add2.elementwise("x + 404", inputs=("x",))(torch.ones(1))


USE = "import add2, torch; print(add2.elementwise('x + 41', inputs=['x'])(torch.ones(1)).item())"


@pytest.mark.slow
def test_the_cache_survives_races_kills_and_corruption(tmp_path):
    def use(**variables):
        assert run_python(USE, ADD2_CACHE_DIR=tmp_path, **variables) == "42.0\n"

    variables = {**os.environ, "ADD2_CACHE_DIR": str(tmp_path)}
    killer = tmp_path / "killer"
    killer.write_text("#!/bin/sh\nkill -9 $PPID\n")
    killer.chmod(0o700)
    killed = subprocess.run(
        [sys.executable, "-c", USE],
        cwd=ROOT,
        env={**variables, "CXX": str(killer), "TMPDIR": str(tmp_path)},
    )
    assert killed.returncode == -9

    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", USE], cwd=ROOT, env=variables, stdout=subprocess.PIPE
        )
        for _ in range(3)
    ]
    assert [rank.communicate()[0] for rank in ranks] == [b"42.0\n"] * 3
    (entry,) = Path(tmp_path, "kernels").iterdir()
    assert entry.parent.stat().st_mode & 0o077 == 0

    written = entry.stat().st_mtime_ns
    use()
    assert entry.stat().st_mtime_ns == written

    entry.write_bytes(entry.read_bytes()[:5000])
    use()
    use(CXX="c++ -DANOTHER_FLAG")
    assert len(list(entry.parent.iterdir())) == 2


@pytest.mark.slow
def test_containers(tmp_path):
    def use(**variables):
        defaults = {"HOME": tmp_path / "home", "XDG_CACHE_HOME": None, "TMPDIR": tmp_path}
        assert run_python(USE, **defaults | variables) == "42.0\n"

    use(ADD2_CACHE_DIR="~/cache")
    assert not (ROOT / "~").exists()
    shutil.copytree(tmp_path / "home/cache", tmp_path / "copy")
    use(ADD2_CACHE_DIR=tmp_path / "copy", HOME=None, CXX="no-such-compiler")

    (tmp_path / "file").touch()  # Not even root can make a folder in it.
    use(ADD2_CACHE_DIR=None, HOME=tmp_path / "file")
    use(ADD2_CACHE_DIR=tmp_path / "file")
