"""The arguments of each call of `f.foreach`."""

from typing import Any


class Rows:
    """Lists and tuples give an item to each call; the rest are shared."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._all: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
        self.lists = {key: x for key, x in self._all.items() if isinstance(x, list | tuple)}
        self.shared = [x for key, x in self._all.items() if key not in self.lists]
        lengths = [len(x) for x in self.lists.values()]
        if not lengths:
            raise TypeError("add2.fuse: foreach needs at least one list")
        if len(set(lengths)) > 1:
            raise ValueError(f"add2.fuse: the lists must have one length, not {lengths}")
        self.length = lengths[0]

    def __getitem__(self, row: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        own = self._all | {key: items[row] for key, items in self.lists.items()}
        args = tuple(x for key, x in own.items() if isinstance(key, int))
        return args, {key: x for key, x in own.items() if isinstance(key, str)}
