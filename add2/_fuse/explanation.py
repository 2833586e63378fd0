"""`f.explain`: what a call came to, as text."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._extension import C
from .._stats import why_left

_KERNELS_SHOWN, _OPERATORS_SHOWN = 12, 8
_REJECTED = "its kernel could not be compiled, or differed from torch"


class _Copying(TorchFunctionMode):
    """Lets deepcopy take tensors that are not leaves, and notes their GPUs."""

    def __init__(self) -> None:
        super().__init__()
        self.gpus: set[torch.device] = set()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not Tensor.__deepcopy__:
            return function(*args, **kwargs or {})
        tensor, memo = args
        self.gpus.update([tensor.device] if tensor.is_cuda else [])
        return copy.deepcopy(tensor.detach(), memo).requires_grad_(tensor.requires_grad)


def explain(call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    memo: dict[int, Any] = {}

    def copied(argument: Any) -> Any:
        with suppress(TypeError):  # An open file or a lock is passed as it is.
            return copy.deepcopy(argument, memo)
        return argument

    with _Copying() as copying:
        args, kwargs = tuple(map(copied, args)), {name: copied(x) for name, x in kwargs.items()}
    with torch.random.fork_rng(copying.gpus):
        log = C.fuse_log(lambda: call(*args, **kwargs))
    return "\n".join(_lines(log))


def _lines(log: "C.Log") -> Iterator[str]:
    launches: dict[str, list[C.Kernel]] = defaultdict(list)
    left: dict[Any, Counter[str]] = defaultdict(Counter)
    for call in log.left:
        left[call.reason][call.name] += 1
    for kernel in log.kernels:
        if kernel.is_rejected:
            left[None].update(kernel.operators)
        else:
            launches[kernel.source].append(kernel)

    ranked = sorted(launches.values(), key=_saving, reverse=True)
    for number, alike in enumerate(ranked[:_KERNELS_SHOWN], 1):
        first = alike[0]
        times = f", {len(alike)} times" * (len(alike) > 1)
        yield (
            f"kernel {number}: {_listed(Counter(first.operators))} "
            f"({first.inputs} in, {first.outputs} out{times}, saves {_saving(alike):,} bytes) "
            f"at {first.line}"
        )
    if rest := ranked[_KERNELS_SHOWN:]:
        yield f"and {len(rest)} more, which save {sum(map(_saving, rest)):,} bytes"
    for reason, names in left.items():
        why = _REJECTED if reason is None else why_left(reason)
        yield f"torch: {_listed(Counter(dict(names.most_common())))}, since {why}"
    yield (
        f"{len(ranked)} kernel{'s' * (len(ranked) != 1)}. "
        f"The recorded calls move {log.bytes:,} bytes, against {log.eager_bytes:,} in eager."
    )


def _saving(launches: list["C.Kernel"]) -> int:
    return sum(x.eager_bytes - x.bytes for x in launches)


def _listed(counts: Counter[str]) -> str:
    names = [name + f" x{count}" * (count > 1) for name, count in counts.items()]
    rest = len(names) - _OPERATORS_SHOWN
    return ", ".join(names[:_OPERATORS_SHOWN]) + f" and {rest} more" * (rest > 0)
