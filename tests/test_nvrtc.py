"""Every route compiles with the NVRTC that torch carries, which needs no GPU."""

import re

import pytest
import torch

from add2 import _runtime
from add2._elementwise.source import Formula, Pass
from support import ROOT

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")

ROUTES = re.findall(
    r"\w+",
    re.search(
        r"enum class Route {(.*?)}", (ROOT / "include/add2/device/routes.h").read_text(), re.DOTALL
    )[1],
)


def compile_route(route, source, *dtypes, architecture=90):
    """The first dtype is the common one. The oldest architecture gets the kernel for numbers."""
    body = f"BodyOf<Route::{route}, Signature<Op, {', '.join(dtypes)}>, {architecture} == 75>"
    text = f"""#define ADD2_COMMON {dtypes[0]}\n#include "add2/device/kernel.cuh"\n{source}
        namespace add2::cuda {{ using Body = {body}; }}"""
    cubin = _runtime.for_cuda(text, "add2::cuda::kernel<add2::cuda::Body>", architecture)
    assert cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("architecture", [75, 90])
def test_every_route(route, architecture):
    source = Formula("x * sigmoid(y)", ("x", "y"), "gate").source(Pass.VALUE, 0)
    compile_route(route, source, "float", "float", "BFloat16", "float", architecture=architecture)


@pytest.mark.parametrize("kind", Pass)
def test_the_names_that_c_and_cuda_give_an_expression(kind):
    text = "std::exp(x) * M_PI * M_SQRT1_2 + ::sqrt(2.0) + ::std::pow(2.f, .5f) + lgamma(3.0)"
    text += " + (x < INFINITY ? erf(x) : NAN) + min(x, HUGE_VAL) + int64_t(2) + pow(x, 2)"
    source = Formula(text, ("x",), "names").source(kind, int(kind is not Pass.VALUE))
    compile_route("Flat", source, *["double"] * (3 if kind is Pass.VALUE else 4))


@pytest.mark.parametrize(
    ("header", "functor", "dtypes"),
    [
        ("moves", "Where", "int64_t int64_t Bool int64_t int64_t"),
        ("moves", "Copy", "Half Half double"),
        ("arithmetic", "Mul", "uint8_t uint8_t Bool uint8_t"),
        ("activations", "GeluBackward", "Half Half Half Half"),
        ("gated_add", "GatedAdd", "double double double double float"),
        ("add_squares", "AddSquaresBackward", "double double double double double double"),
        ("sigmoid", "Sigmoid", "double double int32_t"),
    ],
)
def test_built_in_functors_in_rare_dtypes(header, functor, dtypes):
    source = f'#include "add2/functors/{header}.h"\nnamespace add2 {{ using Op = {functor}; }}'
    compile_route("Scattered", source, *dtypes.split())
