"""A million calls, failing ones among them, leave nothing behind."""

import sys

import pytest

from support import run_python

CALLS = """
    import contextlib, gc, resource, sys
    import numpy as np, torch, add2

    a, b, out = (torch.ones(4, device=sys.argv[1]) for _ in range(3))
    leaf, wrong, array, number = a.clone().requires_grad_(), a[:3], np.ones(4), 1234.5
    swiglu = add2.elementwise("x * sigmoid(x) * y", inputs=("x", "y"))
    often = [
        lambda: add2.add(a, b),
        lambda: add2.add(a, number, out=out),
        lambda: add2.add_(out, b, alpha=number),
        lambda: add2.add(leaf, b),
        lambda: add2.torch_launch_add2(out, a, b, 4),
        lambda: add2.sigmoid(leaf),
        lambda: add2.gated_add(a, b, a, out=out),
        lambda: add2.foreach_add_([out], [b]),
        lambda: add2.foreach_lerp_([out], [b], number),
        lambda: swiglu(leaf, b),
    ]
    seldom = [lambda: add2.add(array, number), lambda: add2.add_squares(leaf, b).sum().backward()]
    failing = [
        lambda: add2.add(a, wrong),
        lambda: add2.add(leaf, wrong),
        lambda: add2.add(a, "text"),
        lambda: add2.add_(leaf, number),
        lambda: add2.foreach_add_([out], [wrong]),
        lambda: swiglu(a, wrong),
    ]

    def usage_after(rounds):
        for _ in range(rounds):
            for call in 25 * often + seldom:
                call()
            for call in failing:
                try:
                    call()
                except (RuntimeError, TypeError):
                    continue
                raise AssertionError("a call should have failed")
        gc.collect()
        watched = (a, b, out, leaf, wrong, array, number)
        exact = [*map(sys.getrefcount, watched), a._use_count(), leaf._use_count()]
        exact.append(torch.cuda.memory_allocated())
        pages = int(open("/proc/self/statm").read().split()[1])
        return exact, pages * resource.getpagesize()

    (exact, resident), (exact_after, resident_after) = usage_after(100), usage_after(4000)
    assert exact_after == exact, (exact, exact_after)
    print(resident_after - resident)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_a_million_calls(device):
    # Sixteen bytes lost by any one of the frequent calls would come to more.
    assert int(run_python(CALLS, device)) < 1 << 20
