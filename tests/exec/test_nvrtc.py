"""Every route compiles with the NVRTC that torch carries, which needs no GPU."""

import re

import pytest
import torch

import add2
from add2 import _runtime
from add2._elementwise.source import Formula, Pass
from fuzz_fuse import EXACT, ROUNDED, choices
from reduction_support import CHAINS, outcome
from support import ROOT, recording_everything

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
    binary, symbol = _runtime.for_cuda(text, "add2::cuda::kernel<add2::cuda::Body>", architecture)
    assert symbol.startswith(b"_ZN4add2") and symbol in binary
    return binary


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("architecture", [75, 90])
def test_every_route(route, architecture):
    source = Formula("x * sigmoid(y)", ("x", "y"), "gate").source(Pass.VALUE, 0)
    compile_route(route, source, "float", "float", "BFloat16", "float", architecture=architecture)


@pytest.mark.parametrize(
    ("architecture", "start"), [(90, b"\x7fELF"), (99, b"\x7fELF"), (990, b"//")]
)
def test_a_card_newer_than_nvrtc_gets_the_nearest_machine_code_or_else_ptx(architecture, start):
    source = Formula("x + 1", ("x",), "next").source(Pass.VALUE, 0)
    binary = compile_route("Flat", source, *["float"] * 3, architecture=architecture)
    assert binary.startswith(start)


def test_every_operator_that_fuse_records_compiles():
    """In a few long kernels, with the gradients of those that are recorded too."""
    steps = [x for x in choices(EXACT + ROUNDED) if not x.startswith(("a *", "a + b"))]
    a, b, c = (torch.rand(4, dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
    scope = {"torch": torch, "F": torch.nn.functional, "a": a, "b": b, "c": c, "n": 0.3, "m": a > b}
    steps += ["a.ceil() + a.trunc() + a.clamp_min(b) + a.clamp_max(0.3) + a.clamp_min(1)"]
    steps += ["(a == b) ^ (a >= b) | m.logical_not().logical_and(b).logical_xor(c)"]
    steps += ["torch.rsub(a, b).clamp_max(b) + a.reciprocal().sgn()"]

    def program(chosen):
        results = [eval(step, scope) * b for step in chosen]
        return sum(results[1:], results[0])

    def train():
        for start in range(0, len(steps), 12):
            add2.fuse(program)(steps[start : start + 12]).sum().backward()

    with recording_everything():
        log = add2._C.fuse_log(train)
        sources = {kernel.source for kernel in log.kernels}
        names = {name for kernel in log.kernels for name in kernel.operators}
    assert set(add2._C.fuse_operators) - names == {"native_dropout_backward"}  # It needs a GPU.
    # Each functor once: a backward pass has many kernels that add nothing.
    seen = set()
    for source in sorted(sources, key=len, reverse=True):
        functors = set(re.findall(r"functor<([\w<>-]+),", source))
        if functors - seen:
            seen |= functors
            inputs = re.findall(r"(\w+) x\d+[,)]", source.partition("const {")[0])
            outputs = ["float"] * int(re.search(r"Functor<\d+, (\d+)>", source)[1])
            compile_route("Scattered", source, "double", *outputs, *inputs)


@pytest.mark.parametrize("name", CHAINS)
def test_each_chain_that_reduces_compiles_with_its_gradients(name):
    inputs = [torch.randn(x, requires_grad=True) for x in ((20, 256), (20, 256), 256)]
    inputs[2].requires_grad_("layer_norm" not in name)  # Or the backward pass would be no step.
    function = (
        CHAINS[name][0] if name != "rms_norm" else CHAINS["mean"][0]
    )  # A CPU has no such kernel.
    with recording_everything():
        log = add2._C.fuse_log(lambda: outcome(add2.fuse(function), inputs))
        sources = [kernel.source for kernel in log.kernels if "Orders" in kernel.source]
    assert sources
    assert ("NormBackward" in "".join(sources[:2])) == (name == "layer_norm")
    for source, shape in zip(sources, ("4, 16, 4, 4", "1, 64, 6, 4"), strict=False):
        assert _runtime.for_cuda(source, f"add2::cuda::rowwise<add2::Op, {shape}>", 75)


TERMS = """
    #include "add2/device/reductions.h"
    struct Op : Functor<2> {
        using Slots = Types<Slot<BFloat16, int(Extent::Whole)>, Slot<float, int(Extent::Strided)>>;
        ADD2_FN Tuple<float> operator()(BFloat16 x, float y) const { return {widen(x) * y}; }
    };"""


@pytest.mark.parametrize(
    "kernel",
    [
        "softmax_statistics<BFloat16, 4>",
        "gradient_sums<Op, 8, false>",
        "group_moments<BFloat16, 1>",
        "group_scales<BFloat16>",
        "group_gradients<Half>",
        "norm_gradients<BFloat16, false, 100, 4, 8, 4, 3>",
        "row_sums<Op, ScaledTotals<Half>, 8>",
        "row_stacks<ScaledTotals<Half>>",
        "column_chains<Op, ChannelsLastMoments, Partials, 8, 16, 4>",
        "column_stacks<CentredSums<float>, BatchGradients<float, true>, 16>",
        "plane_chains<Op, ContiguousMoments, BatchStatistics<float>, 4, 512>",
    ],
)
def test_the_grid_reductions_compile(kernel):
    assert _runtime.for_cuda(TERMS, kernel, 75)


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
