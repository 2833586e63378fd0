"""add2.elementwise: values, derivatives, torch's features, errors and the cache."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import add2
from support import FLOATS, ROOT, label, random, run_python
from tables import LAYOUTS

swiglu = add2.elementwise("x * sigmoid(x) * y", inputs=("x", "y"))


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


UNARY = """exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh
    asinh atanh erf erfc sigmoid abs floor ceil trunc round relu"""
FORMULAS = {
    **{
        f"{name}(x) * y": lambda x, y, name=name: getattr(torch, name)(x) * y
        for name in UNARY.split()
    },
    **{
        f"{name}(x, y)": getattr(torch, name)
        for name in ("pow", "atan2", "hypot", "fmod", "copysign", "fmax", "fmin", "max", "min")
    },
    "acosh(1 + x) - cbrt(y)": lambda x, y: torch.acosh(1 + x) - y ** (1 / 3),
    "std::exp(-x) / expf(y)": lambda x, y: torch.exp(-x) / torch.exp(y),
    "x > 0.5 ? x * y : 0": lambda x, y: torch.where(x > 0.5, x * y, 0),
    "(x < y) * pow(x, 3) + pow(2, y) * sqrt(2.0)": lambda x, y: (x < y) * x**3 + 2**y * 2**0.5,
    "fma(x, y, clamp(x, 0.25, 0.75)) * M_PI": lambda x, y: (x * y + x.clamp(0.25, 0.75)) * torch.pi,
}


def test_every_function_and_its_derivative(device):
    """One kernel for all, since each costs seconds to compile: `which` picks the formula."""
    chain = " ".join(f"which == {i} ? ({text}) :" for i, text in enumerate(FORMULAS)) + " 0"
    operator = add2.elementwise(chain, inputs=("x", "y", "which"))
    operands = list(torch.rand(2, 200, dtype=torch.float64, device=device) * 0.9 + 0.05)
    for i, (text, function) in enumerate(FORMULAS.items()):
        actual = value_and_gradients(lambda x, y, i=i: operator(x, y, i), operands)
        assert_close(actual, value_and_gradients(function, operands), msg=text)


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
    ("expression", "shown"), [("x * sigmod(x)", "sigmod"), ("x +", "expected")]
)
def test_a_wrong_expression_shows_the_compilers_line(expression, shown, device):
    with pytest.raises(RuntimeError, match=f"<expression>.*error.*{shown}") as error:
        add2.elementwise(expression, inputs=("x",))(torch.ones(1, device=device))
    assert len(str(error.value).splitlines()) <= 4


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match="no-such-compiler"):
        add2.elementwise("x + 404", inputs=("x",))(torch.ones(1))


USE = "import add2, torch; print(add2.elementwise('x + 41', inputs=['x'])(torch.ones(1)).item())"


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
    (entry,) = Path(tmp_path, "elementwise").iterdir()
    assert entry.parent.stat().st_mode & 0o077 == 0

    written = entry.stat().st_mtime_ns
    use()
    assert entry.stat().st_mtime_ns == written

    entry.write_bytes(entry.read_bytes()[:5000])
    use()
    use(CXX="c++ -DANOTHER_FLAG")
    assert len(list(entry.parent.iterdir())) == 2
