"""CUDA graphs on the CPU, so that everything around them is tested without a GPU.

A capture records the operators with the addresses of their tensors, and a replay runs them again on
those addresses. As torch's allocator does, a pool hands freed memory to later captures, so graphs
that must not be replayed together overwrite each other's tensors here too.
"""

import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from add2._regions import region
from add2._replay import buffers, recording
from add2._replay.buffers import address, borrowed

_blocks = weakref.WeakKeyDictionary()  # For each pool: its memories, each with its current user.


def _allocate(pool, size):
    blocks = _blocks.setdefault(pool, [])
    block = next((x for x in blocks if x[0].numel() == size and x[1].expired()), None)
    if block is None:
        blocks.append(block := [torch.empty(size, dtype=torch.uint8), None])
        pool.bytes += size
    storage = borrowed(block[0].zero_()).untyped_storage()
    block[1] = StorageWeakRef(storage)
    return storage


def _memory_of(x):
    return torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage())


def _fills_new_tensors():
    """`empty` then launches a kernel, which a CUDA graph captures like any other."""
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    return is_deterministic and torch.utils.deterministic.fill_uninitialized_memory


class _Recorder(TorchDispatchMode):
    def __init__(self, pool):
        super().__init__()
        self.pool, self.steps, self.undo = pool, [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is torch.ops.aten.lift_fresh.default:
            self.steps.append((lambda _: None, ([args[0]],), {}, []))  # Keeps the constant alive.
        if torch.Tag.data_dependent_output in operator.tags:
            raise RuntimeError("operation not permitted when stream is capturing")
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        known = {address(x) for x in given}
        own = {address(memory) for memory, _ in _blocks.get(self.pool, ())}
        self.undo += [
            (borrowed(_memory_of(x)), _memory_of(x).clone()) for x in given if address(x) not in own
        ]
        numbers = {id(x) for x in given if x.dim() == 0 and address(x) not in own}
        aliases = tree_map_only(Tensor, borrowed, (args, kwargs))
        self.steps.append((lambda _: None, ([x for x in given if id(x) in numbers],), {}, []))
        results = tree_map_only(
            Tensor,
            lambda x: x if address(x) in known else self._moved(x),
            operator(*args, **kwargs),
        )
        made = [
            borrowed(x) if isinstance(x, Tensor) and address(x) not in known else None
            for x in tree_leaves(results)
        ]
        if "empty" in operator.name() and not _fills_new_tensors():
            _memory_of(made[0]).zero_()  # A stand-in may be read as indices.
        else:
            self.steps.append((operator, *aliases, made))
        return results

    def _moved(self, x):
        storage = _allocate(self.pool, x.untyped_storage().nbytes())
        moved = torch.empty(0, dtype=x.dtype).set_(storage, x.storage_offset(), x.shape, x.stride())
        _memory_of(moved).copy_(_memory_of(x))
        return moved


class _Graph:
    def __init__(self, pool, steps):
        self._pool, self._steps = pool, steps

    def replay(self):
        with recording.unfused(), torch.no_grad(), torch._C._DisableAutocast():
            for operator, args, kwargs, made in self._steps:
                for place, x in zip(made, tree_leaves(operator(*args, **kwargs)), strict=False):
                    if place is not None:
                        _memory_of(place).copy_(_memory_of(x))


def _record(call, pool, has_custom_operators):
    """A capture runs nothing, so what this one does to the program's tensors is undone."""
    random_state, recorder = torch.get_rng_state(), _Recorder(pool)
    try:
        with recording.unfused(), recorder:
            results = call()
    finally:
        torch.set_rng_state(random_state)
        with recording.unfused():
            for memory, before in reversed(recorder.undo):
                memory.copy_(before)
    return _Graph(pool, recorder.steps), results


def _set_random_state(device, state):
    torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


class Stopwatch:
    """Tests share their machine, so they must not depend on a real one."""

    def __init__(self, device):
        pass

    def run(self, call):
        return call()

    def gpu_over_host(self):
        return 1


_REPLACEMENTS = {
    "is_available": lambda: True,
    "has_native_allocator": lambda: True,
    "supports": lambda device: device.type == "cpu",
    "current_stream": lambda device: 0,
    "allocated_bytes": lambda device: 0,
    "usable_bytes": lambda device: 1 << 36,
    "available_bytes": lambda device: 1 << 36,
    "random_state": lambda device: torch.get_rng_state().numpy().tobytes(),
    "set_random_state": _set_random_state,
    "on_side_stream": lambda device: nullcontext(),
    "run_alone": lambda function, args: function(*args),  # Nobody waits for the CPU's compiler.
    "record": _record,
}


@contextmanager
def replaying_on(device):
    """Even a small call counts as waiting for the host. On the CPU, graphs are emulated."""
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(recording, "Stopwatch", Stopwatch))
        patches.enter_context(mock.patch.object(region, "_MIN_OPERATORS", 8))
        # Idle threads that other tests have left must not change how these are captured.
        patches.enter_context(mock.patch.object(recording, "is_only_thread", lambda: True))
        if device == "cpu":
            patches.enter_context(mock.patch.multiple(recording, **_REPLACEMENTS))
            patches.enter_context(mock.patch.object(buffers, "ALIGNMENT", 64))
        yield
