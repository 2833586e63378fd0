"""Runs a plan. A kernel's first run is checked against torch's own operators."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .._extension import C
from .graph import Op, Slot, mapped
from .kernels import Kernel
from .planner import Action, needed_ops, plan
from .views import View

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def tensor_of(workspace: "C.Workspace", view: View) -> Tensor:
    return workspace.view(view.memory, view.offset, view.dtype, view.sizes, view.strides)


def _outputs(action: Action) -> Sequence[View]:
    return action.outputs if isinstance(action, Kernel) else action.results


def _are_same(ours: Tensor, torchs: Tensor) -> bool:
    """Any NaN equals any other."""
    bits = _BITS[ours.itemsize]
    return bool(
        ((ours.view(bits) == torchs.view(bits)) | ((ours != ours) & (torchs != torchs))).all()
    )


class Execution:
    """`given` are the wanted memories that the caller allocates."""

    def __init__(
        self,
        ops: list[Op],
        wanted: set[int],
        given: set[int],
        device: torch.device,
        fuses: bool = True,
    ) -> None:
        self.ops, self.device = needed_ops(ops, wanted), device
        self.actions: list[Action] = plan(ops, wanted, device) if fuses else list(self.ops)
        self.kernels = [x for x in self.actions if isinstance(x, Kernel)]
        made = {x.memory: x for op in self.ops if not op.writes for x in op.results}
        seen = [x for op in self.ops for x in (*op.inputs, *op.results)]
        self._wanted = wanted
        self._outside = {x.memory for x in seen} - made.keys()
        self._given = given
        self._results = [made[x] for x in wanted if x in made]
        self._results += [op.results[0] for op in self.ops if op.results[0].memory in self._outside]
        self._extents: dict[int, tuple[int, int]] = {}
        for view in (*seen, *(x for action in self.actions for x in _outputs(action))):
            low, high = self._extents.get(view.memory, (view.offset, view.end))
            self._extents[view.memory] = min(low, view.offset), max(high, view.end)

    @property
    def is_trusted(self) -> bool:
        return all(kernel.program.agrees.get(self.device) for kernel in self.kernels)

    @property
    def is_launches_alone(self) -> bool:
        """Whether it needs nothing of Python: no operator of torch's, and no temporary."""
        known = self._outside | self._given
        return all(
            isinstance(x, Kernel) and {y.memory for y in x.outputs} <= known for x in self.actions
        )

    def run(self, workspace: "C.Workspace", numbers: Sequence[Any]) -> bool:
        """Returns whether our kernels ran."""
        verdicts = {kernel.program.agrees.get(self.device) for kernel in self.kernels}
        with torch.no_grad(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            if False in verdicts or (None in verdicts and is_capturing(self.device)):
                self._perform(self.ops, workspace, numbers)
                return False
            if None in verdicts:
                return self._run_both(workspace, numbers)
            self._perform(self.actions, workspace, numbers)
            return True

    def _run_both(self, workspace: "C.Workspace", numbers: Sequence[Any]) -> bool:
        spare, written = C.Workspace(), {x.memory for x in self._results}
        for memory in self._outside:
            low, high = self._extents[memory]
            whole = workspace.view(memory, low, torch.uint8, [high - low], [1])
            if memory in written:  # With the same alignment.
                whole = whole.new_empty(low % 16 + high - low)[low % 16 :].copy_(whole)
            spare.adopt(memory, whole, low)
        for memory in self._given:
            spare.allocate(memory, self._extents[memory][1], self.device)
        self._perform(self.ops, spare, numbers)

        agrees = False
        with suppress(C.NoKernel):  # Without a compiler, the function simply runs.
            self._perform(self.actions, workspace, numbers)
            agrees = all(
                _are_same(tensor_of(workspace, x), tensor_of(spare, x)) for x in self._results
            )
            if not agrees:
                names = ", ".join(dict.fromkeys(op.name for op in self.ops))
                warnings.warn(
                    f"add2.fuse: a kernel for {names} differs from torch, and steps aside",
                    stacklevel=2,
                )
        for kernel in self.kernels:
            kernel.program.agrees.setdefault(self.device, agrees)
        for view in () if agrees else self._results:
            self._deliver(
                workspace, view, tensor_of(spare, view), view.memory in self._outside | self._given
            )
        return agrees

    def _perform(
        self, actions: Sequence[Action], workspace: "C.Workspace", numbers: Sequence[Any]
    ) -> None:
        present = self._outside | self._given
        kept = present | self._wanted
        last_use = {
            x.memory: action for action in actions for x in (*action.inputs, *_outputs(action))
        }

        def real(x: Any) -> Any:
            return (
                tensor_of(workspace, x)
                if isinstance(x, View)
                else numbers[x.place]
                if isinstance(x, Slot)
                else x
            )

        for action in actions:
            if isinstance(action, Kernel):
                for memory in {x.memory for x in action.outputs} - present:
                    workspace.allocate(memory, self._extents[memory][1], self.device)
                action.launch.run(workspace, numbers)
            else:
                results = action.function(**mapped(real, action.arguments))
                tensors = [
                    x
                    for x in (results if isinstance(results, tuple | list) else [results])
                    if x is not None
                ]
                for view, tensor in zip(
                    () if action.writes else action.results, tensors, strict=False
                ):
                    self._deliver(workspace, view, tensor, view.memory in present)
                del results, tensors
            present = present | {x.memory for x in _outputs(action)}
            for view in (*action.inputs, *_outputs(action)):
                if last_use[view.memory] is action and view.memory not in kept:
                    workspace.free(view.memory)

    def _deliver(
        self, workspace: "C.Workspace", view: View, tensor: Tensor, is_there: bool
    ) -> None:
        if not is_there and tensor.stride() == view.strides:
            return workspace.adopt(view.memory, tensor, view.offset)
        if not is_there:
            workspace.allocate(view.memory, view.end, tensor.device)
        tensor_of(workspace, view).copy_(tensor)
        return None
