"""ATen operators on views, as torch itself decomposes a function or its backward pass into them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from .views import View


@dataclass(frozen=True)
class Slot:
    """One of the numbers of a call, which may be another each time."""

    place: int


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: mapped(function, x) for name, x in value.items()}
    if type(value) in (list, tuple):
        return type(value)(mapped(function, x) for x in value)
    return function(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, value)
    return found


@dataclass(frozen=True, eq=False)
class Op:
    function: Any
    arguments: dict[str, Any]  # By name, defaults too. Tensors are Views.
    results: tuple[View, ...]
    writes: bool  # Into its first result, which was there before.
    common: torch.dtype | None  # What torch would promote its first two operands to.
    device: torch.device | None  # None if it uses two.

    @property
    def name(self) -> str:
        return self.function.overloadpacket.__name__.removesuffix("_")

    @property
    def inputs(self) -> Iterator[View]:
        read = {name: x for name, x in self.arguments.items() if name != "out"}
        return (x for x in leaves(read) if isinstance(x, View))

    def mapped(self, function: Callable[[Any], Any]) -> "Op":
        return replace(
            self, arguments=mapped(function, self.arguments), results=mapped(function, self.results)
        )


def _is_view(function: Any) -> bool:
    return function.is_view or function is torch.ops.aten._unsafe_view.default


class Logger(TorchDispatchMode):
    """Runs operators and writes them down. Memories are numbered as they are met, from `inputs` on.

    `admit` is called with each operator first, and may raise.
    """

    def __init__(
        self, inputs: Sequence[Tensor], admit: Callable[[Any], None] | None = None
    ) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.can_replay = True  # Not after one of torch's lazy zeros, which have no memory.
        self._admit = admit
        self._memories: dict[StorageWeakRef, tuple[int, int]] = {}
        self.inputs = [self.view_of(x) for x in inputs]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.

    def view_of(self, tensor: Tensor) -> View:
        start = int(tensor.storage_offset()) * tensor.itemsize
        # As in kernel/fuse/workspace.h, offsets count from a pack's boundary.
        first = len(self._memories), start - tensor.data_ptr() % 16
        memory, base = self._memories.setdefault(StorageWeakRef(tensor.untyped_storage()), first)
        return View(memory, start - base, tensor.dtype, tuple(tensor.shape), tensor.stride())

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if _is_view(function):
            return function(*args, **kwargs or {})
        if self._admit:
            self._admit(function)
        schema = function._schema
        given = {x.name: value for x, value in zip(schema.arguments, args, strict=False)} | (
            kwargs or {}
        )
        arguments = {x.name: given.get(x.name, x.default_value) for x in schema.arguments}
        views = mapped(lambda x: self.view_of(x) if isinstance(x, Tensor) else x, arguments)
        result = function(*args, **kwargs or {})

        tensors = [x for x in leaves(result) if isinstance(x, Tensor)]
        self.can_replay &= not any(x._is_zerotensor() for x in tensors)
        devices = {x.device for x in (*leaves(arguments), *tensors) if isinstance(x, Tensor)}
        pair = args[:2]
        promotes = len(pair) == 2 and all(isinstance(x, Tensor | int | float) for x in pair)
        self.ops.append(
            Op(
                function,
                views,
                tuple(map(self.view_of, tensors)),
                schema.is_mutable,
                torch.result_type(*pair) if promotes else None,
                devices.pop() if len(devices) == 1 else None,
            )
        )
        return result
