"""Every function of add2.elementwise against torch: value, gradient and tangent, at every edge."""

import itertools
import re

import pytest
import torch
from torch.autograd import forward_ad

import add2
from support import ROOT, WITHOUT_INLINING, label, quick_compiler

EDGES = [-torch.inf, -2.5, -1, -0.3, -0.0, 0.0, 0.5, 1, 2, 3.7, torch.inf, torch.nan]

UNARY = """exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh
    asinh acosh atanh erf erfc sigmoid abs floor ceil trunc relu"""
FORMULAS = {
    **{f"{name}(x)": getattr(torch, name) for name in UNARY.split()},
    **{f"{name}(x) * 1.0": getattr(torch, name) for name in ("isnan", "isinf", "isfinite")},
    **{
        f"{name}(x, y)": getattr(torch, name)
        for name in ("pow", "atan2", "hypot", "fmod", "copysign", "fmax", "fmin", "max", "min")
    },
    "fabs(x)": torch.abs,
    "rint(x)": torch.round,
    "round(x)": lambda x: torch.trunc(x + 0.5 * x.detach().sign()),  # C's: ties go away from zero.
    "cbrt(x)": lambda x: (sign := 1 - 2.0 * x.signbit()) * (sign * x) ** (1 / 3),
    "x * y": torch.mul,
    "x / y": torch.div,
    "-x - y": lambda x, y: -x - y,
    "x > y ? x : y": lambda x, y: torch.where(x > y, x, y),
    "std::exp(x) * M_PI + expf(y)": lambda x, y: torch.exp(x) * torch.pi + torch.exp(y),
    "clamp(x, y, z)": torch.clamp,
    "fma(x, y, z)": lambda x, y, z: x * y + z,
}

# One kernel for all, since each costs seconds to compile: `which` picks the formula.
ALL = " ".join(f"which == {i} ? ({text}) :" for i, text in enumerate(FORMULAS)) + " 0"


def value_gradients_and_tangents(function, operands):
    leaves = [x.clone().requires_grad_() for x in operands]
    value = function(*leaves).to(operands[0].dtype)
    zeros = [torch.zeros_like(x) for x in leaves]
    gradients = zeros
    if value.requires_grad:
        gradients = torch.autograd.grad(value, leaves, torch.full_like(value, 2))
    tangents = []
    for i, zero in enumerate(zeros):
        with forward_ad.dual_level():
            duals = [
                forward_ad.make_dual(x, zero + 2) if i == j else x for j, x in enumerate(operands)
            ]
            tangent = forward_ad.unpack_dual(function(*duals)).tangent
        tangents.append(zero if tangent is None else tangent.clone())
    return {"value": value, "gradients": list(gradients), "tangents": tangents}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=label)
def test_every_function(dtype, device, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", f"{quick_compiler(tmp_path)} {WITHOUT_INLINING}")
    operator = add2.elementwise(ALL, inputs=("x", "y", "z", "which"))
    for i, (text, reference) in enumerate(FORMULAS.items()):
        arity = len(set(re.findall(r"\b[xyz]\b", text)))
        points = list(itertools.product(EDGES, repeat=arity)) * 6  # Enough for whole vectors.
        operands = list(torch.tensor(points, dtype=dtype, device=device).T.contiguous())
        actual = value_gradients_and_tangents(
            lambda *xs, i=i: operator(*xs, *[0] * (3 - len(xs)), i), operands
        )
        expected = value_gradients_and_tangents(reference, operands)
        torch.testing.assert_close(
            actual, expected, equal_nan=True, msg=lambda m, t=text: f"{t}: {m}"
        )


@pytest.mark.parametrize("name", ["tanh", "log", "log1p", "sin", "erf"])
def test_vectorised_functions_on_the_cpu(name):
    """The kernel above branches too much to be vectorised."""
    x = torch.cat([torch.tensor(EDGES * 20), torch.randn(10_000) * 5])
    actual = add2.elementwise(f"{name}(x)", inputs=("x",))(x)
    torch.testing.assert_close(actual, getattr(torch, name)(x), equal_nan=True)


def test_every_documented_function_is_here():
    listed = re.search(r"`(exp exp2 .*?)`", (ROOT / "docs/api.md").read_text(), re.DOTALL)[1]
    assert set(listed.split()) <= {text.partition("(")[0] for text in FORMULAS}
