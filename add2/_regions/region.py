"""A module whose calls may be replayed, and the decision, at each call, how to make it.

The calls with one signature go through these stages: plain Python; one that is timed; one that is
logged, and compared with a trace; and from then on that trace, for as long as its guards hold.
"""

import contextlib
import functools
import inspect
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Set
from dataclasses import dataclass, field
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook
from torch.utils._pytree import tree_leaves

from .._extension import C
from .._fused_modules import thread
from .._replay import cache, casts, engine, recording
from .._replay.counters import WARMING_UP, Counts, NotReplayable, Reason, counts_of
from .._replay.replayed import NO_ROOM, Replayed, find_interception, hint
from . import choice
from .operators import Log

if TYPE_CHECKING:
    from .trace import Call, Trace

_MIN_OPERATORS = 12  # A replay costs the host about as much as these do.
_MAX_GPU_OVER_HOST = 2  # Above this, the host's time is hidden behind the GPU's.
# A signature is traced at once if it is that of three of the last few calls. Otherwise, and once a
# few traces have gone to waste, its calls must first have taken about as long as a trace does.
_RECENT_CALLS, _FREE_WASTE, _CALLS_THAT_PAY = 12, 3, 128
_USES_THAT_PAY = 8
_CALLS_OF_REST = 32
_MAX_TRIES = 2  # Once so many equal blocks have failed to trace, the others do not try.
_MAX_SIGNATURES, _MAX_VERSIONS = 1024, 32

_GLOBAL_HOOKS = Reason("a hook is registered for all modules")
_NOT_ON_GPU = Reason("it has no tensor on a GPU")
_NO_GPU = Reason("replay needs an NVIDIA GPU")
_IS_SCRIPTED = Reason("it is a TorchScript module")
_GPU_BOUND = Reason("its kernels take much longer than launching them does")
_NO_BLOCKS = Reason("it is too large to be replayed whole, and has no repeated block")
# Dynamo rewinds the random number generators after a trace, whoever has drawn from them meanwhile.
_HAS_COMPANY = Reason("it cannot be traced while another thread may be using torch")
_TOO_SMALL = Reason("it has too few operators to gain from a replay")

_Watch = Callable[[Callable[[], Any]], Any]  # It makes a call, and takes note of something.


@dataclass
class _Shared:
    """What the regions of one class have learned."""

    traces: "weakref.WeakSet[Trace]" = field(default_factory=weakref.WeakSet)
    failures: dict[Hashable, list[Reason]] = field(default_factory=dict)


@dataclass
class _Version:
    """A trace that has been compared with one module's Python."""

    trace: "Trace"
    replayed: Replayed
    call: "Call"
    uses: int = 0


@dataclass
class _History:
    """Of the calls with one signature."""

    versions: list[_Version] = field(default_factory=list)
    misses: int = 0  # The calls that no version has served, since the last attempt to make one.
    wait: int = 0  # The misses that the next attempt waits for, after a failure.
    failures: int = 0
    reason: Reason = WARMING_UP
    stopwatch: recording.Stopwatch | None = None
    rest: int = 0  # The calls for which no guard is checked, since the last one was of no use.


_shared: "weakref.WeakKeyDictionary[type, _Shared]" = weakref.WeakKeyDictionary()
_regions: dict[int, "Region"] = {}


def _signature_of(value: Any) -> Hashable:
    if type(value) is Tensor and not value.is_nested:
        return value.shape
    return tuple(map(_signature_of, value[:4])) if type(value) in (tuple, list) else None


def _size_of(args: Any, kwargs: Any) -> int:
    return sum(x.numel() for x in (*args, *kwargs.values()) if isinstance(x, Tensor)) or 1


def _counts_of(kind: type[nn.Module]) -> Counts:
    forward = inspect.getattr_static(kind, "forward")  # A TorchScript class would raise.
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return counts_of(kind.__name__, f"{code.co_filename}:{code.co_firstlineno}" if code else "")


def _cached_weights_of(module: nn.Module) -> list["weakref.ref[Tensor]"]:
    return [weakref.ref(x) for x in choice.parameters_of(module) if casts.may_be_cached(x)]


def _count_hooks(module: nn.Module) -> int:
    kinds = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    return sum(len(getattr(x, kind)) for x in choice.modules_of(module) for kind in kinds)


def _device_of(module: nn.Module, values: tuple[Any, ...]) -> torch.device | None:
    leaves = *tree_leaves(values), *choice.parameters_of(module)
    return next(filter(recording.supports, (x.device for x in leaves if torch.is_tensor(x))), None)


class Region:
    """It holds no reference to its module, so that `del` frees the module at once."""

    def __init__(self, module: nn.Module) -> None:
        self.is_block = False
        self.is_dormant = False  # No replay is possible, or it would gain less than deciding costs.
        self._is_small: bool | None = None
        self._counts = _counts_of(type(module))
        self._shared = _shared.setdefault(type(module), _Shared())
        self._histories: dict[Hashable, _History] = {}
        self._recent: deque[Hashable] = deque(maxlen=_RECENT_CALLS)
        self._inner: Set[int] = frozenset()  # The regions that take over where this one cannot.
        self._waste = self._version_count = self._python_calls = 0
        self._create_graph = engine.CreateGraphWatch()
        self._refusal: Reason | None = None
        self._weights: list[weakref.ref[Tensor]] = []  # Those whose casts autocast would keep.
        # These are known once there is a trace.
        self._device: torch.device | None = None
        self._largest_size = 1
        if not recording.is_available() or isinstance(module, torch.jit.ScriptModule):
            self.is_dormant = True
            if not C.fuse_is_recording():  # The summary is to name the model, not its layers.
                self._count(_IS_SCRIPTED if recording.is_available() else _NO_GPU)

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_small is None:
            self._is_small = self.is_block or choice.is_small(module)
            if self._is_small:
                self._weights = _cached_weights_of(module)
            else:
                self._inner = frozenset(map(id, choice.blocks_of(module, must_repeat=True)))
        if not self._is_small and not self.is_block:
            if not self._inner:
                self._count(_NO_BLOCKS)
            return self._run_python(module, args, kwargs)
        # Some releases of Dynamo do not guard against global hooks.
        reason = _GLOBAL_HOOKS if _has_any_global_hook() else self._refusal
        if reason := reason or find_interception(self._create_graph):
            self._count(reason)
            return self._run_python(module, args, kwargs)

        values = *args, *kwargs.values()
        signature = module.training, torch.is_grad_enabled(), *map(_signature_of, values)
        self._recent.append(signature)
        if (history := self._histories.get(signature)) is None:
            history = self._add_history(signature)
        if history.rest:
            history.rest -= 1
            self._count(history.reason)
            return self._run_python(module, args, kwargs)
        for version in history.versions:
            if version.trace.holds(module, args, kwargs):
                return self._run_version(history, version, module, args, kwargs)
        try:
            return self._run_without_version(history, signature, module, args, kwargs)
        finally:
            self._count(history.reason)

    def _count(self, reason: Reason) -> None:
        self._counts.not_replayed[reason] += 1
        self._counts.left_out += bool(self._inner)

    def _add_history(self, signature: Hashable) -> _History:
        if len(self._histories) >= _MAX_SIGNATURES:
            self._histories = {k: x for k, x in self._histories.copy().items() if x.versions}
        return self._histories.setdefault(signature, _History())

    def _run_version(
        self, history: _History, version: _Version, module: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        replayed = version.replayed
        if reason := replayed.refusal:
            # The weight that is used outside, as a tied embedding is, may be in no inner region.
            if (
                version.trace.graph.obstacle or reason == casts.IS_CAST_OUTSIDE
            ) and not self._inner:
                self._descend(module)
            self._count(reason)
            outcome = self._run_python(module, args, kwargs)
        else:
            version.uses += 1
            self._waste -= version.uses == _USES_THAT_PAY
            outcome = version.call(module, args, kwargs)
            reason = NO_ROOM if replayed.lacks_room else None
        if reason and len(history.versions) == 1:
            history.reason, history.rest = reason, _CALLS_OF_REST
        return outcome

    def _run_python(
        self, module: nn.Module, args: Any, kwargs: Any, watch: _Watch | None = None
    ) -> Any:
        """A call that is timed or logged must not have replays inside it."""
        outer, thread.regions = thread.regions, frozenset() if watch else self._inner
        call = functools.partial(module._call_impl, *args, **kwargs)
        try:
            with self._using_autocasts_cache():
                return watch(call) if watch else call()
        except torch.OutOfMemoryError:
            # The Python may have had side effects, so only the program can decide to try again.
            for device in {x.captures[0].device for x in cache.records()}:
                cache.run_out_of_memory(device)
            raise
        finally:
            thread.regions = outer

    def _using_autocasts_cache(self) -> contextlib.AbstractContextManager[None]:
        """A region whose shapes never repeat soon stops paying for this."""
        self._python_calls += 1
        is_early = self._python_calls <= casts.CALLS_WATCHED
        references = self._weights if is_early or self._version_count else ()
        weights = [x for reference in references if (x := reference()) is not None]
        is_on_gpu = weights and recording.supports(weights[0].device)
        if not is_on_gpu or not (block := casts.Block.current(weights[0].device)):
            return contextlib.nullcontext()
        if block.has_old_casts(weights, is_early):
            self._refusal = casts.HAS_OLD_CASTS
        if self._version_count:
            return block.real_call(weights)
        block.cached.update(map(id, weights))
        return contextlib.nullcontext()

    def _run_without_version(
        self, history: _History, signature: Hashable, module: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        history.misses += 1
        if history.misses == 1 and history.versions and history.reason == WARMING_UP:
            history.reason = history.versions[0].trace.why_not(module, args, kwargs)
        if history.misses == 1 and self._device is not None and torch.is_grad_enabled():
            cache.make_room_for_eager(self._device, _size_of(args, kwargs) / self._largest_size)
        # The first call is not timed, since it loads kernels and chooses algorithms.
        needed = 3 if history.stopwatch else 2
        is_free = self._waste < _FREE_WASTE and self._recent.count(signature) >= needed
        wait = needed if is_free else _CALLS_THAT_PAY << max(self._waste - _FREE_WASTE, 0)
        if history.misses < max(wait, history.wait) or self._version_count >= _MAX_VERSIONS:
            return self._run_python(module, args, kwargs)

        run = functools.partial(self._run_python, module, args, kwargs)
        if history.stopwatch is None:
            if (device := _device_of(module, (*args, *kwargs.values()))) is None:
                self._postpone(history, _NOT_ON_GPU, _CALLS_THAT_PAY)
                return run()
            history.stopwatch = recording.Stopwatch(device)
            return run(history.stopwatch.run)
        if history.stopwatch.gpu_over_host() > _MAX_GPU_OVER_HOST:
            self._postpone(history, _GPU_BOUND, 2)  # Another process may have had the GPU.
            return run()
        if not recording.is_only_thread():
            self._postpone(history, _HAS_COMPANY, _CALLS_OF_REST)
            return run()

        log = Log()
        outcome = run(log.run)
        try:
            self._add_version(history, signature, log, module, args, kwargs)
        except NotReplayable as error:
            if error.reason != history.reason:
                hint(self._counts, error.reason)
            self._postpone(history, error.reason, _CALLS_THAT_PAY)
            if error.reason == _TOO_SMALL:
                self.is_dormant = not self._version_count
                self._counts.left_out += self._python_calls * self.is_dormant
            else:
                self._descend(module)
        return outcome

    def _postpone(self, history: _History, reason: Reason, calls: int) -> None:
        history.reason, history.misses, history.stopwatch = reason, 0, None
        history.wait = max(calls, 4 * history.wait)
        history.failures += 1

    def _descend(self, module: nn.Module) -> None:
        self._inner = frozenset(map(id, choice.blocks_of(module, must_repeat=False)))
        self._python_calls += casts.CALLS_WATCHED  # The inner regions watch their own weights.

    def _add_version(
        self,
        history: _History,
        signature: Hashable,
        log: Log,
        module: nn.Module,
        args: Any,
        kwargs: Any,
    ) -> None:
        if len(log.entries) < _MIN_OPERATORS:
            raise NotReplayable(*_TOO_SMALL)
        self._waste += 1  # Until the version has been used enough.
        if log.obstacle:
            raise NotReplayable(*log.obstacle)
        from .trace import Trace  # Importing Dynamo takes seconds.

        trace = next((x for x in list(self._shared.traces) if x.holds(module, args, kwargs)), None)
        kind = signature, hash(tuple(x.call[0] for x in log.entries)), _count_hooks(module)
        failures = self._shared.failures.setdefault((kind, history.failures), [])
        if trace is None and len(failures) >= _MAX_TRIES:
            raise NotReplayable(*failures[-1])
        try:
            trace = trace or Trace(module, args, kwargs)
            if trace.graph.obstacle:
                raise NotReplayable(*trace.graph.obstacle)
            if not trace.holds(module, args, kwargs):
                raise NotReplayable("its guards fail on the very call that was traced")
            log.check(functools.partial(trace.around(trace.graph.run), module, args, kwargs))
        except NotReplayable as error:
            failures.append(error.reason)
            raise
        except Exception as error:  # The real call has been made, and its result must not be lost.
            raise NotReplayable(f"its trace failed: {error!r}".split("\n")[0]) from None
        self._shared.traces.add(trace)
        replayed = Replayed(trace.graph, self._counts, create_graph=self._create_graph)
        valid = [x for x in history.versions if x.trace.is_valid()]
        history.versions = [_Version(trace, replayed, trace.around(replayed)), *valid]
        history.misses = history.wait = 0
        history.reason, history.stopwatch = WARMING_UP, None
        self._version_count += 1
        self._largest_size = max(self._largest_size, _size_of(args, kwargs))
        self._device = trace.graph.device
        self._weights = _cached_weights_of(module)


def call_of(module: nn.Module, is_block: bool) -> Callable[..., Any] | None:
    """What to call in place of the `_call_impl` of an outermost module, or of one of its blocks."""
    if (region := _regions.get(id(module))) is None:
        region = _regions[id(module)] = Region(module)
        weakref.finalize(module, _regions.pop, id(module)).atexit = False
    region.is_block |= is_block
    # The recorder keeps what it learns under a method's `self`. A partial is new at each call.
    return None if region.is_dormant else MethodType(region, module)
