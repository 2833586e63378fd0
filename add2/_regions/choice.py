"""Which modules become regions. Only the shape of the tree of modules decides."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

# Dynamo takes some 20 ms for a module. Equal blocks share one trace, but a whole model has to be
# traced in full, and is more likely to hold something that cannot be replayed.
_MAX_WHOLE, _MAX_BLOCK = 48, 160


def _size(module: nn.Module) -> int:
    return sum(1 for _ in module.modules())


def is_small(module: nn.Module) -> bool:
    return _size(module) <= _MAX_WHOLE


def blocks_of(module: nn.Module, must_repeat: bool) -> list[nn.Module]:
    """The largest submodules that are worth a trace. With `must_repeat`, of a class that recurs."""
    counts = Counter(type(x) for _, x in module.named_modules(remove_duplicate=False))

    def inside(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            is_callable = type(child).forward is not nn.Module.forward
            is_one_layer = not child._modules and type(child).__module__.startswith("torch.")
            is_wanted = counts[type(child)] > 1 or not must_repeat
            if is_callable and is_wanted and not is_one_layer and _size(child) <= _MAX_BLOCK:
                yield child
            else:
                yield from inside(child)

    return list(inside(module))
