"""Which modules become regions. Only the shape of the tree of modules decides.

`run --replay` sees every module of a program, and some are unhashable or have an attribute that
hides `modules` or `parameters`. So this file walks the tree without those methods.
"""

from collections import Counter
from collections.abc import Iterator

from torch import Tensor, nn
from torch.jit import ScriptModule

# Dynamo takes some 20 ms for a module. Equal blocks share one trace, but a whole model has to be
# traced in full, and is more likely to hold something that cannot be replayed.
_MAX_WHOLE, _MAX_BLOCK = 48, 160


def _children(module: nn.Module) -> list[nn.Module]:
    """Dynamo cannot trace a TorchScript module, so those are left out."""
    children = module._modules.values()
    return [x for x in children if x is not None and not isinstance(x, ScriptModule)]


def modules_of(module: nn.Module) -> list[nn.Module]:
    found, seen = [module], {id(module)}
    for parent in found:
        for child in _children(parent):
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def parameters_of(module: nn.Module) -> list[Tensor]:
    """Without those that a lazy module has yet to initialize."""
    found = {id(x): x for owner in modules_of(module) for x in owner._parameters.values()}
    return [x for x in found.values() if x is not None and not nn.parameter.is_lazy(x)]


def is_small(module: nn.Module) -> bool:
    return len(modules_of(module)) <= _MAX_WHOLE


def blocks_of(module: nn.Module, must_repeat: bool) -> list[nn.Module]:
    """The largest submodules that are worth a trace. With `must_repeat`, of a class that recurs."""
    counts = Counter(type(x) for parent in modules_of(module) for x in _children(parent))
    seen = {id(module)}

    def is_block(child: nn.Module) -> bool:
        is_callable = type(child).forward is not nn.Module.forward
        is_one_layer = not child._modules and type(child).__module__.startswith("torch.")
        is_wanted = counts[type(child)] > 1 or not must_repeat
        return (
            is_callable and is_wanted and not is_one_layer and len(modules_of(child)) <= _MAX_BLOCK
        )

    def inside(parent: nn.Module) -> Iterator[nn.Module]:
        for child in _children(parent):
            if id(child) not in seen:
                seen.add(id(child))
                yield from [child] if is_block(child) else inside(child)

    return list(inside(module))
