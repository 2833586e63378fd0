"""Whether one call of a function can stand for others, as its bytecode tells.

It can if it has no effect but on its tensors, and no way to tell two like tensors apart. So all
that it may name is numbers, tensors, pointwise operators, and functions of the same kind. Such a
function runs nothing but torch's operators, so its writes may also be deferred.
"""

import builtins
import dis
import functools
import math
from dataclasses import dataclass
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

from .._extension import C

# Prefixes of the instructions that store, hash, compare identities, catch, or run unseen code.
_TELLING = (
    *[
        "STORE_GLOBAL",
        "STORE_DEREF",
        "STORE_ATTR",
        "STORE_SUBSCR",
        "STORE_SLICE",
        "DELETE_",
        "IS_OP",
        "CONTAINS_OP",
    ],
    *[
        "IMPORT_",
        "MAKE_FUNCTION",
        "YIELD_",
        "FORMAT_",
        "BUILD_SET",
        "BUILD_MAP",
        "BUILD_CONST_KEY_MAP",
    ],
    *["SETUP_", "BEFORE_", "PUSH_EXC_INFO", "LOAD_SPECIAL", "LOAD_SUPER_ATTR", "LOAD_BUILD_CLASS"],
)
_SHAPE_QUERIES = {"shape", "size", "dim", "ndim", "numel"}
_OTHER_SPELLINGS = """
    copy clone fill zero square clip true_divide divide multiply subtract negative absolute to
    type_as float double half bfloat16 bool dtype device nn functional
"""
_ATTRIBUTES = {
    *_SHAPE_QUERIES,
    *(
        start + name + end
        for name in (*C.fuse_operators, *_OTHER_SPELLINGS.split())
        for start in ("", "_foreach_")
        for end in ("", "_")
    ),
    *(name for name in vars(math) if not name.startswith("_")),
    *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype)),
}
_HARMLESS = (torch, torch.nn.functional, math, abs, min, max, float, int, pow, range)
_PATCHABLE = vars(torch), vars(torch.nn.functional), vars(Tensor)
_TORCH_FOLDER = torch.__path__[0]
_VALUES = (type(None), bool, int, float, str, torch.dtype, Tensor, torch.nn.Parameter)


@dataclass(frozen=True)
class _Names:
    globals: frozenset[str]
    attributes: frozenset[str]


@functools.lru_cache
def _names_in(code: CodeType) -> _Names | None:
    found = list(dis.get_instructions(code))
    if any(x.opname.startswith(_TELLING) for x in found):
        return None
    return _Names(
        frozenset(x.argval for x in found if x.opname == "LOAD_GLOBAL"),
        frozenset(x.argval for x in found if x.opname in ("LOAD_ATTR", "LOAD_METHOD")),
    )


def _is_patched(attributes: frozenset[str]) -> bool:
    """Whether another library has put a function of its own under one of these names of torch's."""
    for namespace in _PATCHABLE:
        for name in attributes:
            found = namespace.get(name)
            if type(found) is FunctionType:
                if not found.__code__.co_filename.startswith(_TORCH_FOLDER):
                    return True
            elif callable(found) and not isinstance(found, BuiltinFunctionType | type):
                return True
    return False


class Purity:
    """Of a function, with the arguments that all its calls share."""

    def __init__(self, function: object, shared: list[Any]) -> None:
        self.asks_for_shapes = False
        self._seen: set[object] = set()
        self.holds = all(map(self.is_plain, (function, *shared)))

    def is_plain(self, value: Any) -> bool:
        if type(value) in _VALUES or any(value is x for x in _HARMLESS):
            return True
        if type(value) in (tuple, list):
            return all(map(self.is_plain, value))
        if not isinstance(value, FunctionType):
            return False
        if value in self._seen:
            return True
        self._seen.add(value)
        names = _names_in(value.__code__)
        if names is None or not names.attributes <= _ATTRIBUTES or _is_patched(names.attributes):
            return False
        self.asks_for_shapes |= bool(names.attributes & _SHAPE_QUERIES)
        try:
            named = [value.__globals__.get(x, vars(builtins).get(x)) for x in names.globals]
            named += [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError:  # A variable that has no value yet.
            return False
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        return all(map(self.is_plain, (*named, *defaults)))
