"""What one of Dynamo's graphs does to its arguments, found from its operators' schemas.

Version counters miss writes through `.data`, by batch norm and by Triton kernels. The graph is run
on fake tensors, because some composite operators compute other bits under a dispatch mode.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .flags import Contexts

_TRUSTED_NAMESPACES = ("aten", "prim", "prims", "add2")
_ADDRESS_STORAGE = ("aten::as_strided", "aten::set", "aten::resize", "prims::as_strided")


@dataclass(frozen=True)
class Effects:
    written: frozenset[int]  # The positions of the arguments that may be written.
    addressed: frozenset[int]  # Those whose storage may be reached outside their own elements.
    has_custom_operators: bool


def _storages(values: Any) -> set[torch.UntypedStorage]:
    tensors = (x for x in tree_leaves(values) if isinstance(x, Tensor))
    return {x.untyped_storage() for x in tensors if x.layout == torch.strided}


class _Observer(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.written: set[torch.UntypedStorage] = set()
        self.addressed: set[torch.UntypedStorage] = set()
        self.has_custom_operators = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload) or func.namespace not in _TRUSTED_NAMESPACES:
            # A Triton kernel or another library's operator can do anything with a pointer.
            given = _storages((args, kwargs))
            self.written |= given
            self.addressed |= given
            self.has_custom_operators |= isinstance(func, OpOverload)
            return func(*args, **kwargs)
        if func.namespace == "aten" and torch.is_inference_mode_enabled():
            # Only autograd, which is off here, would have broken a composite operator up.
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        parameters = func._schema.arguments
        named = dict(zip((x.name for x in parameters), args, strict=False)) | kwargs
        for x in parameters:
            # The schemas of batch norm and its relatives do not mark the running statistics.
            if x.is_write or (x.name.startswith("running_") and named.get("training", True)):
                self.written |= _storages(named.get(x.name))
        if func.name().startswith(_ADDRESS_STORAGE):
            self.addressed |= _storages((args, kwargs))
        return func(*args, **kwargs)


def find_effects(graph: Callable[..., Any], args: Sequence[Any], numbers: Sequence[int]) -> Effects:
    """Runs no kernel. `numbers` are the positions of the arguments whose values are known."""
    mode, observer = FakeTensorMode(allow_non_fake_inputs=True), _Observer()
    fakes = list(args)
    for i, x in enumerate(args):
        if isinstance(x, Tensor) and i in numbers:
            value = x.item()
            with mode:  # A fake tensor that is made from a number remembers the number.
                fakes[i] = torch.tensor(value, dtype=x.dtype, device=x.device)
        elif isinstance(x, Tensor):
            fakes[i] = mode.from_tensor(x, static_shapes=True)
    storages = [_storages(x) for x in fakes]
    with Contexts(), mode, observer:
        graph(*fakes)
    return Effects(
        frozenset(i for i, x in enumerate(storages) if x & observer.written),
        frozenset(i for i, x in enumerate(storages) if x & observer.addressed),
        observer.has_custom_operators,
    )
