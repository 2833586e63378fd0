"""In-place operators on whole lists of tensors, whose dtypes may be mixed."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._dispatch import Number, as_number, as_scalar, check_tensors
from ._extension import C, ops


def _as_list(operator: str, name: str, tensors: Iterable[Tensor]) -> list[Tensor]:
    if isinstance(tensors, Tensor) or not isinstance(tensors, Iterable):
        raise TypeError(
            f"add2.{operator}: `{name}` must hold Tensors, but is a {type(tensors).__name__}"
        )
    listed = list(tensors)
    for index, tensor in enumerate(listed):
        if not isinstance(tensor, Tensor):
            check_tensors(operator, **{f"{name}[{index}]": tensor})
    return listed


def _are_aligned_shards(tensors: list[Any], others: list[Any]) -> bool:
    """Whether these are DTensors whose local parts can be paired as they are."""
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import, and then not in use.
    return (
        module is not None
        and len(tensors) == len(others)
        and all(
            type(a) is type(b) is module.DTensor
            and (a.device_mesh, a.placements, a.shape) == (b.device_mesh, b.placements, b.shape)
            and not any(placement.is_partial() for placement in a.placements)
            and not (torch.is_grad_enabled() and (a.requires_grad or b.requires_grad))
            for a, b in zip(tensors, others, strict=True)
        )
    )


def _run(
    operator: str, others_name: str, tensors: Any, others: Any, scale: Any
) -> tuple[list[Tensor], list[Tensor]] | None:
    """Runs the binary's operator if it takes these lists. If not, returns them for torch.ops."""
    if is_dynamo_compiling():
        return list(tensors), list(others)
    kernel = getattr(C, operator)
    if kernel(tensors, others, scale) is None:
        return None
    tensors, others = (
        _as_list(operator, "tensors", tensors),
        _as_list(operator, others_name, others),
    )
    if _are_aligned_shards(tensors, others):
        shards = [[dtensor._local_tensor for dtensor in listed] for listed in (tensors, others)]
        with torch.no_grad():
            if kernel(*shards, scale) is None:
                torch.autograd.graph.increment_version(tensors)
                return None
    return tensors, others


def _check_scale(operator: str, name: str, value: Any, *also: type) -> Any:
    if not isinstance(
        value := as_number(value), (int, float, complex, torch.SymInt, torch.SymFloat, *also)
    ):
        raise TypeError(f"add2.{operator}: `{name}` must be a number, not {type(value).__name__}")
    return value


def foreach_add_(
    tensors: Iterable[Tensor], others: Iterable[Tensor], *, alpha: Number | Tensor = 1
) -> None:
    """`add_(tensors[i], others[i], alpha=alpha)` for every i, in few launches.

    Every pair is checked before any is written.
    """
    alpha = _check_scale("foreach_add_", "alpha", as_scalar(alpha))
    if (lists := _run("foreach_add_", "others", tensors, others, alpha)) is not None:
        ops.foreach_add_(*lists, alpha=alpha)


def foreach_lerp_(
    tensors: Iterable[Tensor], ends: Iterable[Tensor], weight: float | Tensor
) -> None:
    """`tensors[i] += weight * (ends[i] - tensors[i])` for every i, in few launches.

    A 0-dim CUDA `weight` is read when the kernel runs, so a captured graph follows its changes.
    Every pair is checked before any is written.
    """
    weight = _check_scale("foreach_lerp_", "weight", weight, Tensor)
    if (lists := _run("foreach_lerp_", "ends", tensors, ends, weight)) is not None:
        # Named, since a 0-dim tensor would pass for a number too.
        overload = (
            ops.foreach_lerp_.Tensor if isinstance(weight, Tensor) else ops.foreach_lerp_.default
        )
        overload(*lists, weight)
