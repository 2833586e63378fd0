"""Writes the C++ source of one kernel of an expression."""

import enum
import re
from dataclasses import dataclass

from .._runtime.messages import USER_FILE

MAX_INPUTS = 7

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

_TEMPLATE = """\
#define ADD2_PASS {kind}
#define ADD2_CHOSEN {chosen}
#define ADD2_SLOPES {slopes}
#include "add2/expression/functions.h"
{checks}
namespace add2::expression::functions {{
constexpr int kArity = {arity};
ADD2_FN Dual formula({parameters}) {{
  return (
#line 1 "{file_name}"
{expression}
);
}}
}}
#include "add2/expression/passes.h"
"""


class Pass(enum.Enum):
    """What a kernel computes. The last two are of some chosen inputs, given by a bit for each."""

    VALUE = "Value"
    GRADIENT = "Gradient"
    TANGENT = "Tangent"

    def outputs(self, chosen: int) -> int:
        return chosen.bit_count() if self is Pass.GRADIENT else 1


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

    def operands(self, kind: Pass, chosen: int) -> list[str]:
        tangents = [f"tangent of {x}" for i, x in enumerate(self.inputs) if chosen >> i & 1]
        return [*self.inputs, *(["grad"] if kind is Pass.GRADIENT else tangents)]

    def source(self, kind: Pass, chosen: int) -> str:
        mistakes = {
            f"defined({name})": f"the input `{name}` has the name of a C macro; choose another"
            for name in self.inputs
        }
        if "**" in re.sub(r"/\*.*?\*/|//[^\n]*", "", self.expression, flags=re.DOTALL):
            mistakes["1"] = "C++ has no `**`; write pow(x, y)"
        return _TEMPLATE.format(
            kind=kind.value,
            chosen=chosen,
            slopes=0 if kind is Pass.VALUE else kind.outputs(chosen),
            checks="".join(
                f'#if {test}\n#line 1 "{USER_FILE}"\n#error {text}\n#endif\n'
                for test, text in mistakes.items()
            ),
            arity=len(self.inputs),
            parameters=", ".join(f"Dual {name}" for name in self.inputs),
            file_name=USER_FILE,
            expression=self.expression,
        )
