"""`f.foreach`: a function along lists of tensors."""

from collections.abc import Callable, Iterable
from typing import Any

from .._extension import C
from .._rows import Rows
from . import call_function, call_rows, is_installed
from .purity import Purity


def foreach(function: Callable[..., Any], rows: Rows) -> list[Any]:
    results: list[Any] = [None] * rows.length

    def call(row: int) -> Any:
        args, kwargs = rows[row]
        return function(*args, **kwargs)

    def run(one_by_one: Iterable[int], batches: "C.Batches | None") -> None:
        for row in one_by_one:
            try:
                results[row] = call(row)
            except RuntimeError as error:
                error.args = (f"{error} (at index {row})",)
                raise
        if batches:
            batches.run(results)

    purity, batches = Purity(function, rows.shared), None
    if is_installed and purity.holds:
        batches = C.Batches(list(rows.lists.values()), rows.length, call, purity.asks_for_shapes)
    rest = batches.rest if batches else range(rows.length)
    # Writes wait for the later rows' checks only if nothing but torch's operators can read them.
    is_pure = purity.holds and all(purity.is_plain(x[i]) for x in rows.lists.values() for i in rest)
    (call_rows if is_pure else call_function)(run, (rest, batches), {})
    return results
