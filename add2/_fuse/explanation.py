"""`f.explain`: what a call came to, as text."""

from collections.abc import Iterable
from typing import Any

from . import formulas, roles
from .graph import Op
from .kernels import Kernel
from .tape import Forward
from .views import View


def _size(views: Iterable[View]) -> int:
    return sum(x.nbytes for x in views)


def _why(function: Any) -> str:
    if roles.role_of(function) < roles.Role.POINTWISE:
        return "it is not pointwise"
    return "no kernel of ours has torch's bits for these arguments on this device"


def explain(log: list[Any]) -> str:
    """`log` has each tape that was run, and each function that was left to torch, in order."""
    lines, kernels, moved = [], 0, 0
    eager: dict[Any, int] = {}
    for entry in log:
        if not isinstance(entry, Forward):
            lines.append(f"torch: {roles.name_of(entry)}, since {_why(entry)}")
            continue
        execution = entry.execution
        # An operator that two kernels repeat is one to eager.
        eager |= {
            (op.function, *op.inputs, *op.results): _size((*op.inputs, *op.results))
            for op in execution.ops
        }
        for action in execution.actions if execution.is_trusted else execution.ops:
            if isinstance(action, Kernel):
                kernels += 1
                size = _size((*action.inputs, *action.outputs))
                operands = f"{len(action.inputs)} in, {len(action.outputs)} out, {size:,} bytes"
                lines.append(
                    f"kernel {kernels}: {', '.join(op.name for op in action.ops)} ({operands})"
                )
            else:
                size = _size((*action.inputs, *action.results))
                lines.append(
                    f"torch: {action.name}, since {_why_unfused(action, execution.is_trusted)}"
                )
            moved += size
    lines.append(
        f"{kernels} kernel{'s' * (kernels != 1)}. "
        f"The recorded calls move {moved:,} bytes, against {sum(eager.values()):,} in eager."
    )
    return "\n".join(lines)


def _why_unfused(op: Op, is_trusted: bool) -> str:
    if not is_trusted:
        return "its kernel could not be compiled, or differed from torch"
    return "its operands overlap" if formulas.formula_of(op) else "it is not pointwise"
