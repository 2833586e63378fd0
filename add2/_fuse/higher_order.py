"""Lets torch's higher-order operators run under `fuse`: Triton kernels, `cond`, flex attention.

They are dispatched in Python, by tables of their own, and raise on a key that they do not know.
"""

import torch
from torch import _ops

_RECORDER_KEY = torch._C._dispatch_key_parse("DeferredInit")  # The key that `fuse` turns on.


def skip_recorder() -> None:
    """`fuse` still hears of the operators that they call, and of the addresses that they take."""
    _ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_RECORDER_KEY)  # For later ones.
    for operator in list(_ops._higher_order_ops.values()):
        operator.fallthrough(_RECORDER_KEY)
