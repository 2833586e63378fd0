"""Which modules are replayed, which traces are trusted, and what replay may cost."""

import copy
import gc
import pickle
import random
import sys
import weakref
from functools import partial

import pytest
import torch
from torch import nn

import add2
import add2._fuse
import emulator
import fuzz_replay
from add2._regions import choice, region, trace
from add2._replay import cache, counters, recording
from add2._replay.buffers import Results
from programs import (
    STEPS_TO_REPLAY,
    WIDTH,
    Block,
    Loop,
    Model,
    assert_as_eager,
    reasons,
    replays,
)
from support import ROOT, run, run_python

pytestmark = pytest.mark.filterwarnings("error:add2")
compiling = torch.compiler.is_compiling


def with_ending(ending):
    class Ended(Block):
        calls = 0

        def forward(self, x, context):
            return ending(self, super().forward(x, context))

    return partial(Model, Ended)


def train(loop):
    random.seed(0)
    loop.steps()
    loop.see([x.calls for x in loop.model.blocks], random.random())
    return replays()


def count_calls(self, x):
    self.calls += 1
    return x


def round_in_bf16_unless_compiling(self, x):
    with torch.autocast(x.device.type, torch.bfloat16, enabled=not compiling()):
        return (x @ self.up.weight[:WIDTH]).float()


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: grad / 2)


UNTRUSTED = {
    "another operator": (
        lambda _, x: x.sin() if compiling() else x.cos(),
        "where its Python calls",
    ),
    "another number": (lambda _, x: x * (2 if compiling() else 3), "other arguments"),
    "another tensor": (
        lambda _, x: (x.sin(), x.cos())[1 if compiling() else 0] * 2,
        "other arguments",
    ),
    "one operator fewer": (lambda _, x: x if compiling() else x * 2, "`nothing` where"),
    "another result": (
        lambda _, x: (x.sin(), x.cos())[1 if compiling() else 0],
        "returns something else",
    ),
    "another setting": (round_in_bf16_unless_compiling, "or settings"),
    "another gradient": (lambda _, x: x * 1 if compiling() else Halved.apply(x), "or settings"),
    "a side effect": (count_calls, ".calls"),
    "Python's random numbers": (lambda _, x: x * random.random(), ""),
    "a value that is read back": (lambda _, x: x * 2 if x.sum() > 0 else x, "reads a value back"),
    "a graph break": (lambda _, x: torch._dynamo.graph_break() or x, "Dynamo cannot trace it"),
}


@pytest.mark.parametrize("name", UNTRUSTED)
def test_a_trace_that_is_not_the_program_is_not_used(name, device):
    ending, said = UNTRUSTED[name]
    assert assert_as_eager(train, device, with_ending(ending)) == (0, 0)
    (reason,) = set(reasons()) - {counters.WARMING_UP}
    assert said in reason.text
    if name in ("another operator", "a value that is read back", "a graph break"):
        assert reason.line == f"{__file__}:{ending.__code__.co_firstlineno}"


def test_a_trace_may_ask_whether_it_is_compiling_and_restore_an_attribute(device):
    def ending(self, x):
        self.calls = 1
        x = x * 2 if compiling() else torch.mul(x, 2)
        self.calls = 0
        return x

    assert assert_as_eager(train, device, with_ending(ending)) == (6, 6)


def test_a_result_that_is_used_inside_keeps_its_whole_gradient(device):
    class Pair(Block):
        def forward(self, x, context):
            return (result := super().forward(x, context)), result.tanh()

    def call(block, *args):
        first, second = block(*args)
        first.register_hook(lambda x: x * 2)
        return first + second

    assert assert_as_eager(
        lambda x: x.steps(call=call) or replays(), device, partial(Model, Pair)
    ) == (0, 0)


def test_the_largest_repeated_modules_are_chosen():
    stages = [nn.Sequential(Block(), Block()) for _ in range(2)]
    model = nn.ModuleDict(
        {"stem": nn.Linear(1, 1), "stages": nn.ModuleList(stages), "head": Model()}
    )
    assert choice.blocks_of(model, must_repeat=True) == [*stages, *model.head.blocks]
    assert choice.blocks_of(model, must_repeat=False) == [*stages, model.head]


def test_where_the_whole_cannot_be_replayed_its_parts_are(device):
    class Noisy(Model):
        def __init__(self):
            super().__init__()
            del self.spare

        def forward(self, x):
            return super().forward(x * x.max().item())

    share, _ = assert_as_eager(lambda x: x.steps(9) or counters.summary(), device, Noisy)
    assert share == 6 / (2 + 3 * 6)  # The whole counts only until its parts take over.
    assert replays() == (6, 6)


@pytest.fixture
def traces(monkeypatch):
    made, init = [], trace.Trace.__init__
    monkeypatch.setattr(trace.Trace, "__init__", lambda *args: made.append(1) or init(*args))
    return made


def test_equal_blocks_share_a_trace(traces):
    assert assert_as_eager(train, "cpu", with_ending(lambda _, x: x)) == (6, 6) and len(traces) == 1


def test_shapes_that_seldom_repeat_are_not_traced(traces):
    def program(loop):
        for rows in list(range(2, 16)) * 4:
            loop.loss(loop.batch(rows)).backward()

    assert_as_eager(program, "cpu", with_ending(lambda _, x: x))
    assert not traces and set(reasons()) == {counters.WARMING_UP}


def test_an_attribute_that_changes_at_each_step_stops_the_tracing(traces):
    def program(loop):
        for step in range(30):
            for block in loop.model.blocks:
                block.scale = 1 / (2 + step)
            loop.steps(1)

    assert_as_eager(program, "cpu", with_ending(lambda _, x: x))
    assert len(traces) == 3


def test_a_growing_cache_is_found_without_a_trace(traces):
    def ending(self, x):
        self.keys = torch.cat([getattr(self, "keys", x), x])
        return x + self.keys[0]

    def program(loop):
        with torch.no_grad():
            loop.see([loop.model(loop.batch()) for _ in range(STEPS_TO_REPLAY + 1)])
        return replays()

    assert assert_as_eager(program, "cpu", with_ending(ending)) == (0, 0) and not traces
    share, (miss, *_) = counters.summary()
    assert (share, miss.calls, miss.name) == (0, 9, "Ended") and "growing cache" in miss.reason
    assert miss.line == f"{__file__}:{ending.__code__.co_firstlineno + 1}"


def test_a_module_with_few_operators_is_left_alone(traces):
    assert_as_eager(lambda x: x.steps(), "cpu", partial(nn.Linear, WIDTH, WIDTH))
    assert [(x.calls, "few operators" in x.reason) for x in counters.summary()[1]] == [
        (2, False),
        (1, True),
    ]
    assert not traces


def test_a_region_that_waits_for_the_gpu_is_not_traced(traces, monkeypatch):
    monkeypatch.setattr(emulator.Stopwatch, "gpu_over_host", lambda _: 5)
    assert assert_as_eager(train, "cpu", with_ending(lambda _, x: x)) == (0, 0) and not traces
    assert "much longer than launching" in reasons()[-1].text


@pytest.mark.cuda
def test_the_stopwatch_tells_a_long_kernel_from_a_slow_host():
    stopwatch = recording.Stopwatch(torch.device("cuda", 0))
    torch.cuda._sleep(1)
    stopwatch.run(lambda: torch.cuda._sleep(500_000_000))
    assert stopwatch.gpu_over_host() > region._MAX_GPU_OVER_HOST


def test_without_a_gpu_it_runs_fused():
    counters.reset()
    Loop("cpu", replays=True).steps()
    assert replays() == (0, 0) and "GPU" in reasons()[-1].text


def test_it_is_still_that_module(device):
    with emulator.replaying_on(device):
        (loop := Loop(device, replays=True)).steps()
        assert b"add2." not in pickle.dumps(loop.model)
        x, twin = loop.batch(), copy.deepcopy(loop.model).eval()
        replays()
        with torch.no_grad():
            results = [twin(x) for _ in range(STEPS_TO_REPLAY + 1)]
            assert torch.equal(results[-1], twin.__wrapped__(x)) and replays() == (3, 0)
            # Dynamo traces the model itself, and none of add2.
            assert torch.equal(torch.compile(twin, backend="eager")(x), results[-1])
        assert replays() == (0, 0)


def test_del_frees_the_weights_and_the_graphs(device):
    gc.collect()
    before = len(cache.records())
    with emulator.replaying_on(device):
        (loop := Loop(device, replays=True)).steps()
    gc.collect()  # Dynamo leaves cycles behind when it traces.
    assert len(cache.records()) == before + 3
    weights = [weakref.ref(x.untyped_storage()) for x in loop.model.parameters()]
    gc.disable()
    try:
        del loop
        assert not any(x() for x in weights) and len(cache.records()) == before
    finally:
        gc.enable()


@pytest.fixture
def no_graphs(monkeypatch):
    gc.collect()
    for record in cache.records():
        record.drop_graphs()
    monkeypatch.setattr(cache, "_training_limits", {})


def held_bytes(loop):
    return cache.held_bytes(cache.records(), loop.model.stem.weight.device)


def test_graphs_stay_within_their_share_of_the_memory(no_graphs, monkeypatch):
    def program(loop):
        loop.steps()
        return held_bytes(loop), replays()

    whole, _ = assert_as_eager(program, "cpu")
    gc.collect()
    monkeypatch.setattr(cache, "_TRAINING_SHARE", whole / 3 / (1 << 36))
    part, (forward, _) = assert_as_eager(program, "cpu")
    assert 0 < forward < 6 and part < whole
    assert "limit on memory" in reasons()[-1].text


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_out_of_memory_drops_the_graphs_and_goes_on(phase, device, no_graphs, monkeypatch):
    allocate, failures = Results.allocate, []

    def failing(self):
        if failures:
            raise failures.pop()
        return allocate(self)

    def program(loop):
        loop.steps()
        assert bool(cache.records()) == loop.replays
        errors = [torch.OutOfMemoryError()] * loop.replays
        failures.extend(errors * (phase == "forward"))
        loss = loop.loss()
        failures.extend(errors * (phase == "backward"))
        loss.backward()
        assert not failures and not cache.records()
        loop.steps(2)

    monkeypatch.setattr(Results, "allocate", failing)
    assert_as_eager(program, device)


def test_graphs_make_room_for_a_batch_that_is_not_replayed(no_graphs, monkeypatch):
    def program(loop):
        loop.steps()
        monkeypatch.setattr(recording, "available_bytes", lambda _: 2 * held_bytes(loop))
        loop.loss(loop.batch(4)).backward()
        before = len(cache.records())
        loop.loss(loop.batch(32)).backward()
        monkeypatch.undo()
        return before, len(cache.records())

    assert assert_as_eager(program, "cpu") == (3, 0)


def test_only_a_thread_that_may_use_torch_counts_as_company():
    code = """
        import threading, torch
        from add2._replay.recording import is_only_thread
        done, seen = threading.Event(), []
        for target in (done.wait, lambda: done.wait()):
            threading.Thread(target=target, daemon=True).start()
            threading.Event().wait(0.05)
            seen.append(is_only_thread())
        print(seen)
    """
    assert run_python(code) == "[True, False]\n"


def test_a_data_loaders_pinning_thread_is_no_company():
    code = """
        import queue, threading, torch
        from torch.utils.data._utils.pin_memory import _pin_memory_loop
        from add2._replay.recording import is_only_thread
        pinning, done, batches = threading.Event(), threading.Event(), queue.Queue()
        class Batch:
            def pin_memory(self):
                pinning.set(), done.wait()
        torch.accelerator.set_device_index = lambda _: None
        batches.put((0, Batch()))
        arguments = batches, queue.Queue(), 0, done, None
        threading.Thread(target=_pin_memory_loop, args=arguments, daemon=True).start()
        print(pinning.wait(10), is_only_thread())
    """
    assert run_python(code) == "True True\n"


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("setting", "count"), [("expandable_segments:True", 6), ("backend:cudaMallocAsync", 0)]
)
def test_the_allocators_settings(setting, count):
    code = f"""
        import sys; sys.path[:0] = {[str(ROOT / "tests"), str(ROOT / "tests/replay")]}
        import torch, programs
        print(programs.assert_as_eager(lambda x: x.steps() or programs.replays(), "cuda"))
        torch.cuda.empty_cache(), torch.cuda.synchronize()
    """
    assert run_python(code, PYTORCH_CUDA_ALLOC_CONF=setting) == f"{count, count}\n"


@pytest.mark.parametrize(("value", "replay"), [(torch.sin, True), (nn.ReLU(), "yes")])
def test_a_wrong_argument_changes_nothing(value, replay):
    with pytest.raises(TypeError, match="`replay`"):
        add2.fuse(value, replay=replay)
    assert not hasattr(value, "explain")


@pytest.mark.parametrize("autocast", [False, True])
def test_the_compile_back_end_replays_training(autocast, device, monkeypatch):
    def program(loop):
        torch._dynamo.reset()
        for block in loop.model.blocks if loop.replays else ():
            block.compile(backend="add2", mode="reduce-overhead")
        for _ in range(3):
            with loop.autocast(autocast):
                loss = loop.loss()
            loss.backward()
            loop.update()
        return replays()

    monkeypatch.setattr(add2, "fuse", lambda x, **_: x)
    assert assert_as_eager(program, device) == (6, 6)


@pytest.mark.slow
def test_the_command(device, tmp_path):
    (tmp_path / "program.py").write_text(
        f"import sys; sys.path[:0] = {[str(ROOT / 'tests'), str(ROOT / 'tests/replay')]}\n"
        "import emulator, programs\n"
        f"with emulator.replaying_on('{device}'):\n"
        f"    programs.Loop('{device}', replays=False).steps()\n"
        "print(programs.replays())\n"
    )
    assert (
        run(sys.executable, "-m", "add2", "run", "--replay", tmp_path / "program.py") == "(6, 6)\n"
    )


def test_random_loops(device):
    counts = [fuzz_replay.check(seed, device) for seed in range(4)]
    assert sum(min(x) > 0 for x in counts) >= 2


def test_the_recorder_knows_a_model_from_one_call_to_the_next(monkeypatch):
    """Otherwise it would never learn which operators gain nothing from being recorded."""
    origins, call_model = [], add2._fuse.call_model

    def noting(call, *rest):
        origins.append(getattr(call, "__self__", call))
        return call_model(call, *rest)

    monkeypatch.setattr(add2._fuse, "call_model", noting)
    with emulator.replaying_on("cpu"):
        (loop := Loop("cpu", replays=True)).steps(2)
    assert origins == [loop.model] * 2
