"""`fuse(model, replay=True)` in real training loops: eager's bits, and which calls are replayed."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from add2._regions import region
from emulator import replaying_on
from programs import (
    STEPS_TO_REPLAY,
    WIDTH,
    Block,
    Loop,
    Model,
    assert_as_eager,
    differentiable_gradients,
    reasons,
    replays,
)

pytestmark = pytest.mark.filterwarnings("error:add2")
ALL = (3, 3)  # Each block's forward and backward pass.


def after_warm_up(event, device, make=Model, autocast=False):
    """The replays of `event`, and then those of a plain step."""

    def program(loop):
        def step():
            with loop.autocast(autocast):
                loss = loop.loss()
            loss.backward()
            loop.update()

        for _ in range(STEPS_TO_REPLAY + 1):
            step()
        assert not loop.replays or min(replays()) > 0, reasons()
        event(loop)
        loop.update()
        during = replays()
        step()
        return during, replays()

    return assert_as_eager(program, device, make)


@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_accumulate(autocast, device):
    def event(loop):
        for _ in range(2):
            with loop.autocast(autocast):
                loss = loop.loss()
            loss.backward()

    assert after_warm_up(event, device, autocast=autocast) == ((6, 6), ALL)


@pytest.mark.parametrize("autocast", [False, True])
def test_two_forward_passes_before_one_backward(autocast, device):
    """Under autocast they share their casts: first with a call that is not replayed, then not."""

    def event(loop):
        for _ in range(3):
            with loop.autocast(autocast):
                loss = loop.loss() + loop.loss()
            loss.backward()

    assert after_warm_up(event, device, autocast=autocast) == ((15, 15), ALL)


def test_backward_passes_in_any_order_and_more_than_once(device):
    def event(loop):
        for _ in range(3):
            first, second = loop.loss(), loop.loss()
            first.backward(retain_graph=True)
            second.backward()
            first.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            first.backward()

    assert after_warm_up(event, device) == ((15, 24), ALL)


def test_shapes_share_memory_but_not_while_one_awaits_its_backward_pass(device):
    def event(loop):
        for _ in range(STEPS_TO_REPLAY + 1):
            loop.loss(loop.batch(4)).backward()
        assert replays() == (ALL if loop.replays else (0, 0))
        (loop.loss() + loop.loss(loop.batch(4))).backward()
        (loop.loss(loop.batch(4)) + loop.loss()).backward()

    assert after_warm_up(event, device) == ((6, 6), ALL)


def test_a_short_batch_and_a_forward_pass_that_is_dropped(device):
    def event(loop):
        loop.loss(loop.batch(3)).backward()
        loop.loss()

    assert after_warm_up(event, device) == ((3, 0), ALL)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_between_the_two_passes(mode, device):
    def event(loop):
        loss = loop.loss()
        loop.model.eval()
        with mode():
            loop.see([loop.model(loop.batch()) for _ in range(STEPS_TO_REPLAY + 2)])
        loop.model.train()
        loss.backward()

    assert after_warm_up(event, device) == ((9, 3), ALL)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(reentrant, device):
    def program(loop):
        loop.steps(call=partial(checkpoint, use_reentrant=reentrant))
        return replays()

    assert assert_as_eager(program, device) == ((12, 6) if reentrant else (0, 0))
    assert reentrant or "saved-tensor hooks" in reasons()[0].text


def test_a_gradient_scaler_skips_an_overflow(device):
    def program(loop):
        scaler = torch.amp.GradScaler(device, init_scale=4)
        for step in range(STEPS_TO_REPLAY + 3):
            with torch.autocast(device, torch.float16):
                loss = loop.loss()
            scaler.scale(loss * (1e9 if step == STEPS_TO_REPLAY + 1 else 1)).backward()
            scaler.step(loop.optimizer)
            scaler.update()
            loop.optimizer.zero_grad()
        return scaler.get_scale(), replays()

    assert assert_as_eager(program, device) == (2, (9, 9))


def triple(module, args, result):
    return result * 3


# Each changes the middle block, and returns a function that undoes the change.
CHANGES = {
    "attribute": lambda x: setattr(x, "scale", 2.0) or partial(setattr, x, "scale", 0.5),
    "eval": lambda x: x.norm.eval().train,
    "frozen": lambda x: x.up.weight.requires_grad_(False).requires_grad_,
    "hook": lambda x: x.register_forward_hook(triple).remove,
    "inner hook": lambda x: x.up.register_forward_hook(triple).remove,
    "pre-hook": lambda x: x.up.register_forward_pre_hook(lambda _, args: args[0] * 2).remove,
    "backward hook": lambda x: (
        x.up.register_full_backward_hook(lambda _, g, __: (g[0] * 2,)).remove
    ),
    "backward pre-hook": lambda x: (
        x.up.register_full_backward_pre_hook(lambda _, g: (g[0] * 2,)).remove
    ),
    "forward": lambda x: (
        setattr(x.norm, "forward", torch.sin) or partial(delattr, x.norm, "forward")
    ),
}


def test_a_change_takes_effect_at_once(device):
    def event(loop):
        for name, change in CHANGES.items():
            undo = change(loop.model.blocks[1])
            loop.steps(1)
            assert not loop.replays or replays() == (2, 2), name
            undo()
            loop.steps(1)
            assert not loop.replays or replays() == ALL, name
            for x in regions_of(loop):  # Or two changes would count as one that has lasted.
                for history in x._histories.values():
                    history.misses = 0

    assert after_warm_up(event, device)[1] == ALL


def regions_of(loop):
    return [x for block in loop.model.blocks if (x := region._regions.get(id(block)))]


def test_a_change_that_lasts_is_replayed_too(device):
    def event(loop):
        CHANGES["frozen"](loop.model.blocks[1])
        loop.steps(STEPS_TO_REPLAY + 2)

    assert after_warm_up(event, device)[1] == ALL


def test_global_hooks_and_a_patched_class(device, monkeypatch):
    def event(loop):
        with nn.modules.module.register_module_forward_hook(triple):
            loop.loss().backward()
        assert replays() == (0, 0)
        with monkeypatch.context() as patch:
            patch.setattr(nn.BatchNorm1d, "forward", lambda self, x: x * 2)
            loop.loss().backward()

    assert after_warm_up(event, device) == ((0, 0), ALL)


def test_hooks_on_tensors_and_gradients_of_parts(device):
    def event(loop):
        def call(block, *args):
            result = block(*args)
            result.register_hook(lambda x: loop.see(x) or x * 2)
            results.append(result)
            return result

        results, weight = [], loop.model.blocks[0].up.weight
        loss = loop.loss(call=call)
        with weight.register_hook(lambda x: loop.see(x) or x * 3):
            loop.see(torch.autograd.grad(loss, [results[1], weight], retain_graph=True))
            # An input that is a root has a gradient before the block adds its own.
            torch.autograd.backward([loss, results[0]], [None, loop.batch()], retain_graph=True)
            results[2].sum().backward()  # This gradient is expanded from one element.

    assert after_warm_up(event, device) == ((3, 9), ALL)


def test_weights_that_are_loaded_or_replaced(device):
    def event(loop):
        state = {k: x + 1 for k, x in copy.deepcopy(loop.model.state_dict()).items()}
        loop.model.load_state_dict(state)
        loop.steps(1)
        weight = loop.model.blocks[0].up.weight
        weight.data = weight.data * 0.5
        loop.steps(2)

    assert after_warm_up(event, device)[1] == ALL


def test_weights_that_move_between_the_two_passes(device):
    """As FSDP's do."""

    def event(loop):
        loss, weight = loop.loss(), loop.model.blocks[1].down.weight
        values, storage = weight.detach().clone(), weight.untyped_storage()
        storage.resize_(0)
        loop.squatters = [torch.full_like(values, torch.nan) for _ in range(8)]
        storage.resize_(values.nbytes)
        weight.data.copy_(values)
        loss.backward()

    assert after_warm_up(event, device)[0][0] == 3


@pytest.mark.parametrize("victim", ["weight", "input"])
def test_a_saved_tensor_that_is_overwritten_is_an_error(victim, device):
    def event(loop):
        block, x = loop.model.blocks[0], loop.batch().requires_grad_() * 1
        result = block(x, x.sin().detach().requires_grad_() * 1)
        with torch.no_grad():
            (block.up.weight if victim == "weight" else x).mul_(0.5)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(result.sum(), x)

    assert after_warm_up(event, device) == ((1, 0), ALL)


@pytest.mark.parametrize("autocast", [False, True])
def test_create_graph_after_a_replay(autocast, device):
    def event(loop):
        with loop.autocast(autocast):
            loss = loop.loss()
        weights = list(loop.model.stem.parameters())
        gradients = differentiable_gradients(loss, weights)
        loop.see(gradients)
        (loss + sum(x.square().sum() for x in gradients)).backward()

    assert after_warm_up(event, device, autocast=autocast) == ((3, 0), (0, 0))


def second_derivative_of_a_linear_end(loop):
    x = loop.batch().requires_grad_()
    (gradient,) = differentiable_gradients(loop.model.blocks[0](x * 1, x * 1).sum(), [x])
    gradient.square().sum().backward()


def update_inside_autocast(loop):
    with loop.autocast():
        loop.steps(1)
        with torch.no_grad():
            loop.loss()


def cast_outside(loop):
    with loop.autocast():
        loss = loop.loss() + F.linear(loop.batch(), loop.model.blocks[0].up.weight).mean()
    loss.backward()


@pytest.mark.parametrize(
    ("event", "autocast", "said"),
    [
        (second_derivative_of_a_linear_end, False, "second derivative"),
        (update_inside_autocast, True, "inside an autocast block"),
        (cast_outside, True, "code outside Block"),
    ],
)
def test_what_a_replay_can_no_longer_reproduce_is_an_error(event, autocast, said, device):
    with replaying_on(device):
        loop = Loop(device, replays=True)
        for _ in range(STEPS_TO_REPLAY + 1):
            with loop.autocast(autocast):
                loss = loop.loss()
            loss.backward()
        with pytest.raises(RuntimeError, match=f"add2: .*{said}"):
            event(loop)


def test_create_graph_in_another_model_pauses_replay(device):
    def event(loop):
        x = loop.batch().requires_grad_()
        differentiable_gradients(x.sin().sum(), [x])

    assert after_warm_up(event, device) == ((0, 0), (0, 0))


def test_a_loop_that_always_has_create_graph_is_never_replayed(device):
    def program(loop):
        for _ in range(STEPS_TO_REPLAY + 2):
            x = loop.batch().requires_grad_()
            torch.autograd.grad(loop.loss(x), x, create_graph=True)[0].square().sum().backward()
            loop.update()
        return replays()

    assert assert_as_eager(program, device) == (0, 0)
    assert any("create_graph" in x.text for x in reasons())


def test_a_weight_that_other_code_casts_too_is_not_replayed(device):
    def program(loop):
        for _ in range(STEPS_TO_REPLAY + 3):
            cast_outside(loop)
            loop.update()
        return replays()

    assert assert_as_eager(program, device) == (6, 6)
    assert "code outside it" in reasons()[-1].text


def test_a_loop_with_two_forward_passes_under_autocast(device):
    def program(loop):
        for _ in range(6):
            replays()
            with loop.autocast():
                loss = loop.loss() + loop.loss()
            loss.backward()
            loop.update()
        return replays()

    assert assert_as_eager(program, device) == (6, 6)


@pytest.mark.parametrize("calls", [2, 4])
def test_an_update_inside_an_autocast_block_is_not_replayed(calls, device):
    """Eager goes on with its casts of the old weights."""

    def program(loop):
        for _ in range(4):
            with loop.autocast():
                loop.steps(1)
                sum(loop.loss() for _ in range(calls - 1)).backward()
        return replays()

    assert assert_as_eager(program, device) == (0, 0)
    assert "change inside an autocast block" in reasons()[-1].text


def test_a_block_that_is_called_in_a_loop_under_autocast(device):
    def make():
        model = Model()
        model.blocks = nn.ModuleList([Block()] * 3)
        return model

    def program(loop):
        for _ in range(7):
            replays()
            with loop.autocast():
                loss = loop.loss()
            loss.backward()
            loop.update()
        return replays()

    assert assert_as_eager(program, device, make) == ALL, reasons()


class Attending(Block):
    def forward(self, x, context):
        heads = super().forward(x, context).unflatten(1, (2, -1)).transpose(0, 1)[None]
        mixed = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.25)
        return mixed[0].transpose(0, 1).flatten(1).float()


@pytest.mark.cuda
@pytest.mark.parametrize("kernel", ["FLASH", "EFFICIENT", "CUDNN"])
def test_attention_with_dropout(kernel):
    """The backward pass draws the forward pass's numbers again, whether it is replayed or run."""

    def event(loop):
        with loop.autocast():
            loss = loop.loss()
        loss.backward(retain_graph=True)
        with torch.autograd.set_detect_anomaly(True):
            loss.backward()

    with sdpa_kernel(getattr(SDPBackend, f"{kernel}_ATTENTION")):
        assert after_warm_up(event, "cuda", partial(Model, Attending), autocast=True) == (ALL, ALL)


def test_a_small_module_is_replayed_whole_with_a_leaf_as_its_input(device):
    def make():
        return nn.Sequential(*(x for _ in range(4) for x in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))

    def program(loop):
        for _ in range(STEPS_TO_REPLAY + 2):
            with loop.autocast():
                loss = loop.loss(x := loop.batch().requires_grad_())
            loss.backward()
            loop.see(x.grad)
        return replays()

    assert assert_as_eager(program, device, make) == (2, 2)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def forward(self, x, y):
        return [(head(z).tanh() * z).sin() for head, z in zip(self.heads, (x, y), strict=True)]


@pytest.mark.parametrize("first_apart", [0, STEPS_TO_REPLAY + 1])
def test_results_that_are_differentiated_apart(first_apart, device):
    def program(loop):
        for step in range(STEPS_TO_REPLAY + 3):
            losses = [x.sum() for x in loop.model(loop.batch(), loop.batch())]
            for loss in losses if step >= first_apart else [sum(losses)]:
                loss.backward()
                loop.see([x.grad for x in loop.model.parameters()])
            loop.update()
        return replays()

    assert assert_as_eager(program, device, TwoHeads) == ((2, 3) if first_apart else (0, 0))


def test_results_from_unrelated_graphs_are_not_replayed(device):
    def program(loop):
        for _ in range(STEPS_TO_REPLAY + 2):
            inputs = [loop.batch().requires_grad_().sin() for _ in range(2)]
            sum(loop.model(*inputs)).sum().backward()
        return replays()

    assert assert_as_eager(program, device, TwoHeads) == (0, 0)
    assert "same arguments" in reasons()[-1].text


def perceptron():
    return nn.Sequential(*(x for _ in range(5) for x in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))


def test_weights_that_are_tied_later_share_their_cast(device):
    def program(loop):
        for step in range(2 * STEPS_TO_REPLAY + 2):
            if step == STEPS_TO_REPLAY + 1:
                loop.model[2].weight = loop.model[0].weight
            with loop.autocast():
                loss = loop.loss()
            loss.backward()
            loop.update()
        return replays()

    assert assert_as_eager(program, device, perceptron) >= (1, 1)


@pytest.mark.parametrize("modes", [(True, True), (True, False), (False, True), (False, False)])
def test_an_input_that_changes_inside_an_autocast_block_keeps_its_first_cast(modes, device):
    def program(loop):
        loop.model.requires_grad_(False)
        for _ in range(STEPS_TO_REPLAY + 2):
            x = loop.batch().requires_grad_()
            with loop.autocast():
                for has_gradients in modes:
                    loss = torch.set_grad_enabled(has_gradients)(loop.loss)(x)
                    loop.see(has_gradients and torch.autograd.grad(loss, x))
                    x.detach().add_(1)
        return replays()

    assert (assert_as_eager(program, device, perceptron) >= (1, 1)) == modes[0]


@pytest.mark.parametrize(
    "transformed",
    [lambda x: torch.func.jvp(torch.sin, (x,), (x,))[1], torch.vmap(lambda row: row @ row * row)],
)
def test_a_trace_leaves_no_transform_switched_on(transformed, device):
    class Transforming(Block):
        def forward(self, x, context):
            return transformed(super().forward(x, context)).tanh()

    def program(loop):
        loop.steps()
        assert not torch._C._are_functorch_transforms_active()
        return replays()

    assert assert_as_eager(program, device, partial(Model, Transforming)) == (0, 0)


@pytest.mark.parametrize("is_result", [False, True])
def test_a_hook_that_a_trace_would_skip(is_result, device):
    class Clipping(Block):
        def forward(self, x, context):
            hidden = super().forward(x, context)
            if not torch.compiler.is_compiling():
                hidden.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
            return hidden if is_result else hidden.tanh()

    def program(loop):
        loop.steps()
        return replays()

    assert assert_as_eager(program, device, partial(Model, Clipping)) == (0, 0)


def test_a_region_whose_weight_is_used_outside_hands_over_to_its_submodules(device):
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.tied, self.block = nn.Linear(WIDTH, WIDTH), Block()

        def forward(self, x, context):
            return self.block(self.tied(x).float(), context)

    def program(loop):
        for _ in range(5 * STEPS_TO_REPLAY):
            with loop.autocast():
                loss = loop.loss() + sum(x.tied(loop.batch()).mean() for x in loop.model.blocks)
            loss.backward()
            loop.update()
        return replays()

    assert assert_as_eager(program, device, partial(Model, Stack, 2)) >= (2, 2)
