"""ATen's pointwise operators as C++, rounded as torch's own kernels round them.

A formula names its operator's arguments in braces. They come cast to the common dtype, in its
arithmetic type `T`; a number keeps that type's precision. What it calls is in functors/steps.h.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch

from .graph import Op, Slot
from .views import View

_SIMPLE_MATHS = """
    exp2 expm1 log log2 log10 log1p sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh
    erf erfc
"""

# Worth computing once, where the result is broadcast.
COSTLY = set(f"{_SIMPLE_MATHS} exp pow sigmoid silu gelu softplus mish elu".split()) - {"sqrt"}

_OF_FLOATS = {
    **{name: f"std::{name}({{self}})" for name in _SIMPLE_MATHS.split()},
    **{name: f"std::{name}({{self}})" for name in ("exp", "floor", "ceil", "trunc")},
    "round": "std::rint({self})",
    "rsqrt": "inverse_root({self})",
    "reciprocal": "1 / {self}",
    "div": "Div()({self}, {other})",
    "atan2": "std::atan2({self}, {other})",
    "sigmoid": "ExactSigmoid()({self})",
    "silu": "Silu()({self})",
    "mish": "Mul()({self}, std::tanh(std::log1p(std::exp({self}))))",
    "leaky_relu": "{self} > 0 ? {self} : Mul()({self}, {negative_slope})",
    "softplus": "{self} * {beta} > {threshold} ? {self} "
    ": std::log1p(std::exp({self} * {beta})) / {beta}",
    "elu": "{self} > 0 ? Mul()({self}, {scale}) "
    ": Mul()(std::expm1({self} * {input_scale}), {alpha} * {scale})",
    "hardsigmoid": "Mul()(at_most(at_least(sum({self}, T(3)), T(0)), T(6)), T(1.f / 6))",
    "hardswish": "Mul()({self} * at_most(at_least(sum({self}, T(3)), T(0)), T(6)), T(1.f / 6))",
    "lerp": "Lerp{{{{}}, Scalar({weight}), nullptr}}({self}, {end})",
    "addcmul": "Addcmul{{{{}}, Scalar({value})}}({self}, {tensor1}, {tensor2})",
    "addcdiv": "scaled_sum({self}, {value}, {tensor1} / {tensor2})",
    "silu_backward": "SiluBackward()({grad_output}, {self})",
    "sigmoid_backward": "ExactSigmoidBackward{{{{}}, dtype_of<Common>}}({grad_output}, {output})",
    "tanh_backward": "TanhBackward{{{{}}, dtype_of<Common>}}({grad_output}, {output})",
    "leaky_relu_backward": "{self} > 0 ? {grad_output} : Mul()({grad_output}, {negative_slope})",
}

_OF_ANY = {
    "mul": "Mul()({self}, {other})",
    "neg": "Neg()({self})",
    "abs": "magnitude({self})",
    "sign": "(0 < {self}) - ({self} < 0)",
    "sgn": "(0 < {self}) - ({self} < 0)",
    "relu": "at_least({self}, T(0))",
    "hardtanh": "at_most(at_least({self}, {min_val}), {max_val})",
    "bitwise_and": "{self} & {other}",
    "bitwise_or": "{self} | {other}",
    "bitwise_xor": "{self} ^ {other}",
    "bitwise_not": "kind_of<T> == Kind::Boolean ? !{self} : ~{self}",
}

_SIGNS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_TESTS = {
    **{name: f"{{self}} {sign} {{other}}" for name, sign in _SIGNS.items()},
    "isnan": "{self} != {self}",
    "logical_not": "!{self}",
    "logical_and": "{self} && {other}",
    "logical_or": "{self} || {other}",
    "logical_xor": "!{self} != !{other}",
}

_COPIES = {
    "_to_copy": "self",
    "clone": "self",
    "copy": "src",
    "scalar_tensor": "s",
    "fill": "value",
    "full_like": "fill_value",
}
_CONSTANTS = {"zero": 0, "zeros": 0, "zeros_like": 0, "ones_like": 1}
_CLAMPS = ("clamp", "clamp_min", "clamp_max")
_JOINS = {"cat", "stack", "slice_backward", "select_backward"}
_SPECIAL = """
    add sub rsub pow gelu gelu_backward clamp clamp_min clamp_max maximum minimum where masked_fill
    threshold_backward
"""

NAMES = {*_OF_FLOATS, *_OF_ANY, *_TESTS, *_COPIES, *_CONSTANTS, *_JOINS, *_SPECIAL.split()}

# Those whose CPU kernels round once, and exactly. The rest use vector libraries, or differ between
# a loop's body and its tail.
_EXACT = """
    add sub rsub mul div neg abs sign sgn reciprocal floor ceil trunc round pow threshold_backward
    where masked_fill bitwise_and bitwise_or bitwise_xor bitwise_not
"""
_ON_CPUS = {*_TESTS, *_COPIES, *_CONSTANTS, *_JOINS, *_EXACT.split()}

_MAX_PARTS = 8


@dataclass(frozen=True)
class Rounded:
    """A number that is first cast to the common dtype, as a tensor would be."""

    number: Any


@dataclass(frozen=True)
class Reciprocal:
    number: Any


@dataclass(frozen=True)
class Compute:
    text: str
    operands: dict[str, Any]
    common: torch.dtype
    gives_bool: bool = False


@dataclass(frozen=True)
class Choose:
    """The first operand whose test holds, with its bits as they are; failing all, `otherwise`."""

    tests: list[tuple[Compute, Any]]
    otherwise: Any
    common: torch.dtype


@dataclass(frozen=True)
class Join:
    result: View  # Perhaps with one more dimension than the operator's.
    dim: int
    parts: list[tuple[int, Any]]  # Each one's length, and a view or a number.


Formula = Compute | Choose | Join


def formula_of(op: Op) -> Formula | None:
    """None unless a kernel of ours would have torch's bits."""
    if op.name not in NAMES or op.device is None or len(op.results) != 1:
        return None
    (result,) = op.results
    views = [*op.inputs, result]
    if any(x.dtype.is_complex or x.numel == 0 or x.dtype not in CPP_TYPES for x in views):
        return None
    if _is_integer(result.dtype) and any(isinstance(x, float) for x in op.arguments.values()):
        return None  # torch truncates the number, or raises, by its value.
    if op.device.type == "cpu" and not _is_exact_on_cpu(op):
        return None
    has_two_bounds = all(isinstance(op.arguments.get(x), View) for x in ("min", "max"))
    if has_two_bounds and op.arguments["self"].sizes != result.sizes:
        return None  # Eager's backward pass may raise, and would not while we watch it.
    if op.name in _JOINS:
        return None if op.writes else _join(op, result)
    formula = _select(op, result) or _compute(op, result)
    if isinstance(formula, Compute) and op.name in ("relu", "hardtanh", *_CLAMPS):
        x = op.arguments["self"]  # A NaN is passed on as it is.
        return Choose(
            [(Compute("{x} != {x}", {"x": x}, formula.common, gives_bool=True), x)],
            formula,
            formula.common,
        )
    return formula


CPP_TYPES = {
    torch.bool: "Bool", torch.uint8: "uint8_t", torch.int8: "int8_t", torch.int16: "int16_t",
    torch.int32: "int32_t", torch.int64: "int64_t", torch.float16: "Half",
    torch.bfloat16: "BFloat16", torch.float32: "float", torch.float64: "double",
}  # fmt: skip


def _is_number(value: Any) -> bool:
    return isinstance(value, Slot | int | float)


def _is_integer(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and dtype != torch.bool


def _is_exact_on_cpu(op: Op) -> bool:
    if op.name in ("mul", "div") and op.common and op.common.itemsize == 2:
        other = op.arguments["other"]  # One element is not cast to the common dtype.
        if (
            isinstance(other, View)
            and other.nbytes == other.dtype.itemsize
            and other.dtype != op.common
        ):
            return False
        if _is_number(op.arguments["self"]):
            return False
    if op.name == "pow":
        return op.arguments["exponent"] in (0, 1, 2)
    return op.name in _ON_CPUS and op.arguments.get("alpha", 1) == 1


def _common(op: Op, result: View) -> torch.dtype | None:
    """The dtype that the operator computes in: its result's, unless it writes into another."""
    if op.name in _TESTS:
        return op.common or op.arguments["self"].dtype
    dtypes = {
        x.dtype
        for name, x in op.arguments.items()
        if isinstance(x, View) and name not in ("mask", "condition")
    }
    if not op.writes or dtypes == {result.dtype}:
        return result.dtype
    is_binary = (
        op.name in ("add", "sub", "mul", "div") and op.common and op.common.is_floating_point
    )
    return op.common if is_binary else None


def _select(op: Op, result: View) -> Choose | None:
    name, arguments = op.name, op.arguments
    if name in _CONSTANTS:
        return Choose([], _CONSTANTS[name], result.dtype)
    if name in _COPIES:
        source = arguments[_COPIES[name]]
        # A float that does not fit an integer gives whatever the compiler made of it.
        is_float = isinstance(source, View) and source.dtype.is_floating_point
        return None if is_float and _is_integer(result.dtype) else Choose([], source, result.dtype)
    if (common := _common(op, result)) is None:
        return None

    def test(text: str, dtype: torch.dtype = common, **operands: Any) -> Compute:
        return Compute(text, operands, dtype, gives_bool=True)

    x = arguments.get("self")
    if name == "where":
        return Choose(
            [(test("{c}", torch.bool, c=arguments["condition"]), x)], arguments["other"], common
        )
    if name == "masked_fill" and _is_number(arguments["value"]):
        return Choose(
            [(test("{c}", torch.bool, c=arguments["mask"]), arguments["value"])], x, common
        )
    if name == "threshold_backward":
        is_off = test("{x} <= {limit}", x=x, limit=Rounded(arguments["threshold"]))
        return Choose([(is_off, 0)], arguments["grad_output"], common)
    if name == "pow" and arguments["exponent"] in (0, 1) and isinstance(x, View):
        return Choose([], x if arguments["exponent"] else 1, common)

    # With tensors for bounds, a NaN is passed on as it is.
    low = arguments.get("other" if name == "maximum" else "min")
    high = arguments.get("other" if name == "minimum" else "max")
    if name in ("maximum", "minimum", *_CLAMPS) and (
        isinstance(low, View) or isinstance(high, View)
    ):
        text = "{x}" if low is None else "greater({x}, {low})"
        text = text if high is None else f"lesser({text}, {{high}})"
        operands = {key: view for key, view in {"x": x, "low": low, "high": high}.items() if view}
        tests = [(test("{v} != {v}", v=view), view) for view in operands.values()]
        return Choose(tests, Compute(text, operands, common), common)
    return None


def _compute(op: Op, result: View) -> Compute | None:
    name, arguments, common = op.name, dict(op.arguments), _common(op, result)
    if common is None or arguments.get("rounding_mode") or "decimals" in arguments:
        return None
    assert op.device is not None
    on_cpu = op.device.type == "cpu"
    if _is_number(arguments.get("other")):
        if name in _TESTS or (on_cpu and name in ("add", "sub", "rsub")):
            arguments["other"] = Rounded(arguments["other"])
        elif name == "div" and not on_cpu:
            name, arguments["other"] = "mul", Reciprocal(arguments["other"])
    if _is_number(arguments.get("self")):
        if name in ("div", "atan2"):
            return None
        if name in (*_TESTS, "pow") or on_cpu:
            arguments["self"] = Rounded(arguments["self"])

    text = _TESTS.get(name) or _OF_ANY.get(name)
    if name in ("add", "sub", "rsub"):
        a, b = ("{other}", "{self}") if name == "rsub" else ("{self}", "{other}")
        signed = "{}" if name == "add" else "Neg()({})"
        is_plain = arguments["alpha"] == 1
        text = (
            f"sum({a}, {signed.format(b)})"
            if is_plain
            else f"scaled_sum({a}, {signed.format('{alpha}')}, {b})"
        )
    elif name in _CLAMPS:
        low, high = arguments.get("min"), arguments.get("max")
        if any(isinstance(bound, float) and math.isnan(bound) for bound in (low, high)):
            return None
        text = "{self}" if low is None else "at_least({self}, {min})"
        text = text if high is None else f"at_most({text}, {{max}})"
    elif name in ("neg", "abs") and common == torch.float32:
        text = f"with_plain_nan({text})"
    elif not text and common.is_floating_point:
        if name.startswith("gelu"):
            kind = "GeluTanh" if arguments["approximate"] == "tanh" else "Gelu"
            text = (
                f"{kind}()({{self}})"
                if name == "gelu"
                else f"{kind}Backward()({{grad_output}}, {{self}})"
            )
        elif name == "pow":
            text = _power(arguments, common)
        else:
            text = _OF_FLOATS.get(name)
    if not text:
        return None
    used = {key: value for key, value in arguments.items() if f"{{{key}}}" in text}
    return Compute(text, used, common, gives_bool=name in _TESTS)


def _power(arguments: dict[str, Any], common: torch.dtype) -> str:
    exponent = arguments["exponent"]
    if isinstance(exponent, View):
        return "std::pow({self}, {exponent})"
    roots = {0.5: "std::sqrt({self})", -0.5: "inverse_root({self})", -1: "1 / {self}"}
    # These multiply in the tensor's own dtype, to which the exponent has been rounded too.
    square = "round_to(dtype_of<Common>, Mul()({self}, {self}))"
    products: dict[float, str] = {2: square, 3: f"Mul()({square}, {{self}})", -2: f"1 / {square}"}
    rounded = torch.tensor(exponent, dtype=torch.float64, device="cpu").to(common).item()
    arguments["exponent"] = Rounded(exponent)
    return roots.get(exponent) or products.get(rounded, "std::pow({self}, {exponent})")


def _join(op: Op, result: View) -> Join | None:
    arguments, rank = op.arguments, len(result.sizes)
    dim = arguments["dim"] % rank
    length = result.sizes[dim]

    def with_dim(x: View, at: int) -> View:
        sizes, strides = (*x.sizes[:at], 1, *x.sizes[at:]), (*x.strides[:at], 0, *x.strides[at:])
        return View(x.memory, x.offset, x.dtype, sizes, strides)

    parts: list[tuple[int, Any]]
    if op.name == "cat":
        parts = [(x.sizes[dim], x) for x in arguments["tensors"]]
    elif op.name == "stack":
        parts = [(1, with_dim(x, dim)) for x in arguments["tensors"]]
    elif op.name == "select_backward":
        start = arguments["index"] % length
        parts = [(start, 0), (1, with_dim(arguments["grad_output"], dim)), (length - start - 1, 0)]
    else:
        grad = arguments["grad_output"]
        start, _, step = slice(arguments["start"], arguments["end"], arguments["step"]).indices(
            length
        )
        if step == 1:
            parts = [(start, 0), (grad.sizes[dim], grad), (length - start - grad.sizes[dim], 0)]
        elif step == 2 and start < 2 and length == 2 * grad.sizes[dim]:
            result, dim = result.unflattened(dim, 2), dim + 1
            parts = [(start, 0), (1, with_dim(grad, dim)), (1 - start, 0)]
        else:
            return None
    return (
        Join(result, dim, [part for part in parts if part[0]]) if len(parts) <= _MAX_PARTS else None
    )
