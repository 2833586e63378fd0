"""The Python half of add2.fuse. The recorder and the planner are in kernel/fuse/.

Importing this package puts the recorder in torch's dispatcher, where it stays, idle between calls.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from .._extension import C

# The built-in functions of torch's that go round its dispatcher. Not every build has each.
_EXPOSE_A_TENSOR = """
    data_ptr const_data_ptr untyped_storage numpy tolist apply_ map_ map2_
"""
_TOUCH_ANYTHING = """
    _to_dlpack _to_dlpack_versioned _cuda_setStream _accelerator_setStream Stream.__enter__
    Stream.__exit__ Stream.record_event Stream.wait_stream Stream.synchronize Stream.query
    Event.record _CudaEventBase.record _CudaStreamBase.synchronize _CudaStreamBase.query
    _cuda_synchronize _accelerator_synchronizeDevice _CUDAGraph.capture_begin
    _CUDAGraph.capture_end _CUDAGraph.replay
"""


def _builtins(home: object, names: str) -> list[object]:
    found = (
        functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), home)
        for path in names.split()
    )
    return [x for x in found if x is not None]


def _simply_call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


call_function, call_model, call_rows = C.fuse_function, C.fuse_model, C.fuse_rows
try:
    C.fuse_install(
        _builtins(torch._C.TensorBase, _EXPOSE_A_TENSOR),
        _builtins(torch._C, _TOUCH_ANYTHING),
        torch._C._ImperativeEngine.run_backward,
    )
    is_installed = True
except RuntimeError as error:
    warnings.warn(
        f"add2.fuse fuses nothing: another library is in its place. {error}", stacklevel=2
    )
    call_function = call_model = call_rows = _simply_call
    is_installed = False
