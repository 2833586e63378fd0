"""x + 2x for int32 host arrays, transfers included: NumPy, Numba, add and streamed_add."""

import importlib.util
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import add2
from results import Goal, Results, Row, argument_parser
from timing import race, wall_clock

Array = NDArray[Any]
Contender = Callable[[Array, Array, Array], object]  # a, b, out


def numba_contenders() -> dict[str, Contender]:
    if not importlib.util.find_spec("numba"):
        print("skipping Numba: it is not installed", file=sys.stderr)
        return {}
    # numba-cuda 0.30 looks up a name that NumPy 2.5 dropped.
    vars(np).setdefault("row_stack", np.vstack)
    from numba import cuda

    if not cuda.is_available():
        print("skipping Numba: no GPU (NUMBA_ENABLE_CUDASIM=1 simulates one)", file=sys.stderr)
        return {}
    from numba_add import explicit_copies, implicit_copies

    warnings.filterwarnings("ignore", ".*Host array used in CUDA kernel")  # That is the point.

    return {"Numba implicit": implicit_copies, "Numba explicit": explicit_copies}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--size", type=int, default=20_000_000)
    options = parser.parse_args()

    x = np.arange(options.size, dtype=np.int32)
    y = 2 * x
    contenders: dict[str, Contender] = {
        "add": lambda a, b, out: add2.add(a, b, out=out),
        "NumPy": lambda a, b, out: np.add(a, b, out=out),
        **numba_contenders(),
    }
    if options.device == "cuda":
        contenders["streamed_add"] = lambda a, b, out: add2.streamed_add(a, b, out=out)

    results = Results.start(options.device)
    for dtype in ("int32", "float64"):

        def into_new_array(contender: Contender, dtype: str = dtype) -> Array:
            out = np.empty(x.shape, dtype)
            contender(x, y, out)
            return out

        for name, contender in contenders.items():
            if not np.array_equal(into_new_array(contender), 3 * x):
                raise SystemExit(f"{name} gave a wrong result")
        times = race(
            {
                name: wall_clock(partial(into_new_array, contender), 1, "cpu")
                for name, contender in contenders.items()
            },
            5,
        )
        on_cpu = {name: times.pop(name) for name in ("add", "NumPy")}
        results.rows.append(Row("on the CPU", f"into {dtype}", on_cpu, goal=Goal(4, "NumPy")))
        if len(times) > 1:
            goal = Goal(3, "Numba explicit") if "streamed_add" in times else None
            results.rows.append(
                Row("through the GPU", f"into {dtype}", dict(reversed(times.items())), goal=goal)
            )
    results.finish(options.json)


if __name__ == "__main__":
    main()
