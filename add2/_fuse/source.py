"""Writes the functor of one fused kernel."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from .formulas import CPP_TYPES, Reciprocal, Rounded
from .graph import Slot
from .views import View

_TWICE_THE_SIZE = {1: torch.int16, 2: torch.int32, 4: torch.int64}

_TEMPLATE = """\
#include "add2/functors/steps.h"
namespace add2::steps {{
struct Program : Functor<{inputs}, {outputs}> {{
  static constexpr bool kTakesNumbers = false, kIsHeavy = true;
  Scalar number[{numbers} + 1];
  ADD2_FN auto operator()({parameters}) const {{
{body}
    return Tuple<{types}>{{{results}}};
  }}
}};
}}
namespace add2 {{ using Op = steps::Program; }}
"""


@dataclass(frozen=True)
class Value:
    """One element in three forms, of which the compiler drops those that are not used."""

    dtype: torch.dtype
    stored: str  # In its dtype, with a NaN's payload.
    wide: str  # In the arithmetic type.
    unrounded: str | None = None  # As that, before it was narrowed to 16 bits.


class Source:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._loads: dict[View, str] = {}
        self._stores: dict[View, Value] = {}
        self.numbers: list[tuple[int, Any, bool]] = []  # See Launch in kernel/fuse/workspace.h.

    def load(self, view: View) -> Value:
        return self.from_stored(view.dtype, self._loads.setdefault(view, f"x{len(self._loads)}"))

    def store(self, view: View, value: Value) -> None:
        self._stores[view] = self.cast(value, view.dtype)

    def number(self, number: Any, dtype: torch.dtype) -> str:
        """In the arithmetic type of `dtype`."""
        if isinstance(number, Rounded):
            return self.constant(number.number, dtype).wide
        inverts = isinstance(number, Reciprocal)
        scalar = self._scalar(number.number if inverts else number, inverts)
        return f"{scalar}.as<Compute<{CPP_TYPES[dtype]}>>()"

    def constant(self, number: Any, dtype: torch.dtype) -> Value:
        exact = "double" if dtype.is_floating_point or dtype == torch.bool else "int64_t"
        text = f"cast<{CPP_TYPES[dtype]}>({self._scalar(number, False)}.as<{exact}>())"
        return self.from_stored(dtype, self._line(text))

    def from_stored(self, dtype: torch.dtype, name: str) -> Value:
        return Value(dtype, name, f"cast<Compute<{CPP_TYPES[dtype]}>>({name})")

    def compute(self, text: str, common: torch.dtype, dtype: torch.dtype) -> Value:
        """`text` is in terms of `Common` and its arithmetic type `T`."""
        stored = CPP_TYPES[dtype]
        types = f"using Common = {CPP_TYPES[common]}; using T = Compute<Common>;"
        name = self._line(f"[&] {{ {types} return Compute<{stored}>({text}); }}()")
        if dtype.is_floating_point and dtype.itemsize == 2:
            return Value(
                dtype, f"cast<{stored}>({name})", self._line(f"rounded<{stored}>({name})"), name
            )
        return Value(dtype, f"cast<{stored}>({name})", name)

    def choose(self, test: Value, then: Value, otherwise: Value) -> Value:
        return self.from_stored(
            then.dtype, self._line(f"{test.wide} ? {then.stored} : {otherwise.stored}")
        )

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        if value.dtype == dtype:
            return value
        if value.dtype == torch.float64 and dtype.is_floating_point and dtype.itemsize == 2:
            return self.compute(f"before_narrowing({value.wide})", dtype, dtype)
        return self.compute(f"cast<T>({value.wide})", dtype, dtype)

    def finish(self) -> tuple[str, list[View], list[View]]:
        """The text, the outputs and the inputs."""
        inputs: dict[View, str] = {}
        unpacking = []
        for view, parts in _in_pairs(self._loads).items():
            name = inputs[view] = parts[0] + "_both" * (len(parts) - 1)
            for which, part in enumerate(parts if len(parts) == 2 else ()):
                dtype = next(x.dtype for x, known in self._loads.items() if known == part)
                unpacking.append(
                    f"const auto {part} = half_of<{CPP_TYPES[dtype]}>({name}, {which});"
                )

        outputs: dict[View, str] = {}
        for view, values in _in_pairs(self._stores).items():
            # Two floats are narrowed in one instruction, if that is left until they are stored.
            names = [x.unrounded if all(y.unrounded for y in values) else x.stored for x in values]
            pair = f"paired<{CPP_TYPES[view.dtype]}, {CPP_TYPES[values[0].dtype]}>"
            outputs[view] = self._line(
                f"{pair}({', '.join(names)})" if len(values) == 2 else names[0]
            )

        text = _TEMPLATE.format(
            inputs=len(inputs),
            outputs=len(outputs),
            numbers=len(self.numbers),
            parameters=", ".join(
                f"{CPP_TYPES[view.dtype]} {name}" for view, name in inputs.items()
            ),
            body="\n".join(f"    {line}" for line in (*unpacking, *self._lines)),
            types=", ".join(f"decltype({name})" for name in outputs.values()),
            results=", ".join(outputs.values()),
        )
        return text, list(outputs), list(inputs)

    def _scalar(self, number: Any, inverts: bool) -> str:
        entry = (number.place, 0, inverts) if isinstance(number, Slot) else (-1, number, inverts)
        # Constants are not merged, or the text would depend on whether two of them are equal.
        if entry[0] < 0 or entry not in self.numbers:
            self.numbers.append(entry)
            return f"number[{len(self.numbers) - 1}]"
        return f"number[{self.numbers.index(entry)}]"

    def _line(self, text: str) -> str:
        name = f"v{len(self._lines)}"
        self._lines.append(f"auto {name} = {text};")
        return name


def _in_pairs(operands: dict[View, Any]) -> dict[View, list[Any]]:
    """Makes a memory's even and odd elements one operand of twice the size, with no gaps."""
    merged, seconds = {}, set()
    for view, first in operands.items():
        size = view.dtype.itemsize
        second = replace(view, offset=view.offset + size)
        is_even = view.offset % (2 * size) == 0 and all(step % 2 == 0 for step in view.strides)
        if is_even and size in _TWICE_THE_SIZE and second in operands and 2 in view.strides:
            both = replace(
                view, dtype=_TWICE_THE_SIZE[size], strides=tuple(step // 2 for step in view.strides)
            )
            if both not in operands:
                merged[view] = both, [first, operands[second]]
                seconds.add(second)
    return dict(
        merged.get(view, (view, [x])) for view, x in operands.items() if view not in seconds
    )
