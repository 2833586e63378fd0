"""What a program can see besides values: aliases, the order of hooks, and the process's state."""

import random
from unittest import mock

import pytest
import torch
from torch import nn

import add2
from add2 import _fused_modules
from add2._replay import counters, obstacles, recording
from emulator import replaying_on
from jobs import deterministic_algorithms
from programs import STEPS_TO_REPLAY, WIDTH, Model, assert_as_eager, reasons, replays

pytestmark = pytest.mark.filterwarnings("error:add2")
STEPS = STEPS_TO_REPLAY + 2


class Small(nn.Module):
    """It is replayed whole."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.end((self.first(x * 2).tanh() + x).sin() * x - 1)

    def end(self, x):
        return self.second(x)


def assert_refused(program, device, said, make=Small):
    assert assert_as_eager(lambda loop: program(loop) or replays(), device, make) == (0, 0)
    assert any(said in x.text for x in reasons()), reasons()


@pytest.mark.parametrize("shape", [(WIDTH,), (1, WIDTH)])
def test_weights_that_get_one_gradient_do_not_share_their_grad(shape, device):
    class Summed(Small):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Parameter(torch.randn(WIDTH)), nn.Parameter(torch.randn(shape))

        def end(self, x):
            return self.second(x) * (self.a + self.b)

    def program(loop):
        for _ in range(STEPS):
            loop.loss().backward()
            nn.utils.clip_grad_norm_(loop.model.parameters(), 0.1)
            loop.update()
        return replays()

    assert assert_as_eager(program, device, Summed) == (2, 2)


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_hooks_on_weights_run_in_eagers_order(register, device):
    def program(loop):
        for name, weight in loop.model.named_parameters():
            getattr(weight, register)(lambda _, name=name: loop.see(name))
        loop.steps()

    assert_refused(program, device, "hook on its gradient")


def test_weights_that_are_written_through_data_inside_an_autocast_block(device):
    def program(loop):
        with loop.autocast(), torch.no_grad():
            for _ in range(STEPS):
                loop.loss()
                loop.model.first.weight.data.mul_(0.9)

    assert_refused(program, device, "inside an autocast block")


def test_a_saved_input_that_is_written_through_data(device):
    def program(loop):
        for _ in range(STEPS):
            loss = loop.loss(x := loop.batch())
            x.data.add_(1)
            loss.backward()
            loop.update()

    assert_refused(program, device, "through `.data`")


def test_a_pass_for_each_layer_with_an_update_between_them(device):
    def program(loop):
        for _ in range(STEPS):
            loss = loop.loss()
            for layer in loop.model.children():
                loss.backward(inputs=[*layer.parameters()], retain_graph=True)
                loop.update()

    def make():
        return nn.Sequential(Small(), nn.Linear(WIDTH, WIDTH))

    assert_refused(program, device, "several backward passes", make)


def test_tracing_leaves_pythons_random_numbers_and_validation_alone(device, monkeypatch):
    class Scaled(Small):
        def end(self, x):
            return x * random.uniform(0.9, 1.1)

    def program(loop):
        random.seed(0)
        loop.steps()
        loop.see(random.random(), torch.distributions.Distribution._validate_args)

    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    assert_refused(program, device, "`random`", Scaled)


def test_nothing_is_traced_beside_another_thread(device):
    def program(loop):
        recording.is_only_thread = lambda: False  # `replaying_on` puts the real one back.
        loop.steps()

    assert_refused(program, device, "another thread")


def test_a_rehearsal_leaves_the_generator_alone_though_a_thread_turns_up(device, monkeypatch):
    class Dropping(Small):
        def end(self, x):
            return nn.functional.dropout(self.second(x))

    def rehearse_in_company(call, rehearse=recording.rehearse):
        rehearse(call)
        rehearsals.append(call)
        recording.is_only_thread = lambda: False  # `replaying_on` puts the real one back.

    rehearsals = []
    monkeypatch.setattr(recording, "rehearse", rehearse_in_company)
    assert_as_eager(lambda loop: loop.steps(), device, Dropping)
    assert rehearsals


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.LSTM(WIDTH, WIDTH, num_layers=2, dropout=0.5)

    def forward(self, x):
        return (self.layers((x * 2).tanh() + x)[0].sin() * x - 1).cos() * 2


def test_a_recurrent_layer_keeps_its_dropout_beside_blocks_that_are_replayed(device):
    def make():
        model = Model()
        model.stem = Recurrent()
        return model

    assert assert_as_eager(lambda loop: loop.steps() or replays(), device, make) == (6, 6)


def test_a_recurrent_layer_that_dynamo_traces_is_not_replayed(device):
    with torch._dynamo.config.patch(allow_rnn=True):
        assert_refused(lambda loop: loop.steps(), device, "recurrent layer", Recurrent)


def test_a_scalar_on_the_cpu_gets_its_gradient(device, monkeypatch):
    class Tempered(Small):
        def end(self, x):
            return self.second(x) * self.temperature

    def program(loop):
        loop.model.temperature = torch.tensor(0.5, requires_grad=True)
        loop.steps()
        loop.see(loop.model.temperature.grad)

    if device == "cpu":  # The emulator takes the CPU for a GPU.
        monkeypatch.setattr(obstacles, "is_number", lambda x: getattr(x, "ndim", 0) == 0)
    assert_refused(program, device, "needs a gradient", Tempered)


def test_another_allocator_is_left_alone(device):
    class Untraced(Small):
        """Other tests have left a trace of `Small`."""

    def program(loop):
        with mock.patch.object(recording, "has_native_allocator", lambda: False):
            loop.steps()

    assert_refused(program, device, "allocator", Untraced)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_program_that_forbids_waiting_for_the_gpu():
    def program(loop):
        torch.cuda.set_sync_debug_mode("error")
        try:
            loop.steps()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return replays()

    assert assert_as_eager(program, "cuda", Small) == (2, 2)


@pytest.mark.parametrize("has_gradients", [True, False])
def test_deterministic_algorithms_fill_no_input_of_a_graph(has_gradients, device):
    def program(loop):
        for _ in range(STEPS):
            with torch.set_grad_enabled(has_gradients):
                loss = loop.loss()
            if has_gradients:
                loss.backward(), loop.update()
        assert torch.utils.deterministic.fill_uninitialized_memory
        return replays()

    with deterministic_algorithms():
        forward, backward = assert_as_eager(program, device, Small)
    assert forward > 0 and (backward > 0) == has_gradients


def test_a_sparse_gradient(device):
    class Embedding(Small):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(WIDTH, WIDTH, sparse=True)

        def end(self, x):
            return x + self.table(x.argmax(1))

    def program(loop):
        for _ in range(STEPS):
            loop.loss().backward()
            loop.see(loop.model.table.weight.grad._values())
            loop.model.zero_grad()

    assert_refused(program, device, "sparse gradient", Embedding)


def test_batched_gradients_and_autocast_in_a_backward_pass(device):
    def program(loop):
        loop.steps()
        result, weight = loop.model(loop.batch()), loop.model.first.weight
        given = torch.randn(2, *result.shape, device=device)
        options = {"retain_graph": True, "is_grads_batched": True}
        loop.see(torch.autograd.grad(result, weight, given, **options))
        with loop.autocast():
            loop.see(torch.autograd.grad(result.square().mean(), weight))
        return replays()

    assert assert_as_eager(program, device, Small) == (3, 3)


def test_a_second_pass_through_a_shared_trunk_is_an_error(device):
    class Forked(Small):
        def end(self, x):
            return self.second(x), x.cos()

    def program(loop):
        for _ in range(STEPS):
            sum(loop.model(loop.batch())).sum().backward()
        first, second = loop.model(loop.batch())
        first.sum().backward()
        with pytest.raises(RuntimeError, match="a second time"):
            second.sum().backward()
        return replays()

    assert assert_as_eager(program, device, Forked) == (3, 3)


def test_a_view_that_is_changed_in_place_is_replayed(device):
    def program(loop):
        for _ in range(STEPS):
            loop.model(loop.batch().view(2, 4, WIDTH)).div_(0.7).square().mean().backward()
            loop.update()
        return replays()

    assert assert_as_eager(program, device, Small) == (2, 2)


def test_the_summary_names_a_failing_guard_and_a_model_without_blocks():
    def program(loop):
        loop.steps()
        loop.model.first.weight.requires_grad_(False)
        loop.steps(1)

    assert_as_eager(program, "cpu", Small)
    share, misses = counters.summary()
    assert share == 2 / 7 and "requires_grad" in misses[-1].reason
    assert "29% of" in (said := str(add2.stats())) and "Small (4 calls, at test_replay" in said
    flat = [nn.Tanh() for _ in range(48)]
    assert_refused(
        lambda x: x.steps(1),
        "cpu",
        "no repeated block",
        lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), *flat),
    )


class Hiding(Small):
    """It hides two methods of nn.Module, and cannot be hashed."""

    modules = parameters = __hash__ = None


def with_padding(module):
    return nn.Sequential(module, *(nn.Identity() for _ in range(50)))


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("wrap", [lambda x: x, with_padding], ids=["alone", "in a large model"])
@pytest.mark.parametrize(
    ("make", "place"),
    [
        pytest.param(
            lambda: torch.jit.trace(Small(), torch.ones(WIDTH)),
            "cpu",
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="no TorchScript"),
        ),
        (lambda: nn.LazyLinear(4), "cpu"),
        (lambda: Small().to("meta"), "meta"),
        (Hiding, "cpu"),
    ],
    ids=["scripted", "lazy", "meta", "hiding"],
)
def test_unusual_modules_run_when_every_module_is_replayed(make, place, wrap, monkeypatch):
    def outputs():
        torch.manual_seed(0)
        model, x = wrap(make()), torch.randn(8, WIDTH).to(place)
        with torch.autocast("cpu", enabled=place == "cpu"), torch.no_grad():
            return [model(x) for _ in range(STEPS)]

    expected = outputs()
    for name in ("covers_every_module", "replays_every_module"):
        monkeypatch.setattr(_fused_modules._FusedCall, name, False)  # So that they are restored.
    _fused_modules.fuse_every_module(replay=True)
    with replaying_on("cpu"):
        torch.testing.assert_close(outputs(), expected, rtol=0, atol=0)
