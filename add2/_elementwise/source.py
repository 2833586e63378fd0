"""Writes the C++ source of one kernel of an expression."""

import re
from dataclasses import dataclass

import torch

MAX_INPUTS = 7  # Backward has 2 n + 1 operands, and a plan has room for 16.

# What the compiler calls the expression's lines in its messages.
FILE_NAME = "<expression>"

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
    char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr
    constinit continue decltype default delete do double dynamic_cast else enum explicit export
    extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq
    nullptr operator or or_eq private protected public register reinterpret_cast requires return
    short signed sizeof static static_assert static_cast struct switch template this thread_local
    throw true try typedef typeid typename union unsigned using virtual void volatile wchar_t while
    xor xor_eq
"""

_CPP_TYPES = {
    torch.bool: "Bool",
    torch.uint8: "uint8_t",
    torch.int8: "int8_t",
    torch.int16: "int16_t",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "float",
    torch.float64: "double",
}

_TEMPLATE = """\
#define ADD2_REAL {real}
#define ADD2_SLOPES {slopes}
#include <tuple>
#include "add2/dtype.h"
#include "add2/expression/functions.h"
namespace add2::expression::functions {{
using Common = {common};
using Stored = ::std::tuple<{stored}>;
constexpr int kArity = {arity};
ADD2_FN Dual formula({parameters}) {{
  return (
#line 1 "{file_name}"
{expression}
);
}}
}}
#include "add2/expression/entry.h"
"""


def _check_name(argument: str, name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"add2.elementwise: `{argument}` takes str, not {type(name).__name__}")
    if (
        not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name)
        or "__" in name
        or name in _KEYWORDS.split()
    ):
        raise ValueError(f"add2.elementwise: {name!r} in `{argument}` is not a usable C++ name")


@dataclass(frozen=True)
class Formula:
    expression: str
    inputs: tuple[str, ...]
    name: str

    def __post_init__(self) -> None:
        if not isinstance(self.expression, str):
            kind = type(self.expression).__name__
            raise TypeError(f"add2.elementwise: `expression` must be a str, not {kind}")
        if not self.expression.strip():
            raise ValueError("add2.elementwise: `expression` is empty")
        _check_name("name", self.name)
        for name in self.inputs:
            _check_name("inputs", name)
        if not 1 <= len(set(self.inputs)) == len(self.inputs) <= MAX_INPUTS:
            raise ValueError(
                f"add2.elementwise: `inputs` must be 1 to {MAX_INPUTS} different names, "
                f"not {self.inputs}"
            )

    def source(self, backward: bool, common: torch.dtype, operands: list[torch.dtype]) -> str:
        """`operands` are the dtypes that the inputs, and then any gradient, are stored in."""
        arity = len(self.inputs)
        outputs = [common] * (arity if backward else 1)
        return _TEMPLATE.format(
            real="double" if common == torch.float64 else "float",
            slopes=arity if backward else 0,
            common=_CPP_TYPES[common],
            stored=", ".join(_CPP_TYPES[dtype] for dtype in (*outputs, *operands)),
            arity=arity,
            parameters=", ".join(f"Dual {name}" for name in self.inputs),
            file_name=FILE_NAME,
            expression=self.expression,
        )
