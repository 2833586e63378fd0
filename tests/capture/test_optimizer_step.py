"""`fuse(optimizer)` is that optimizer, and its own `step` runs in a fused scope."""

import copy
import gc
import inspect
import pickle
import sys
import types
import weakref

import pytest
import torch
from torch import nn
from torch.optim import LBFGS, SGD, AdamW
from torch.optim.lr_scheduler import StepLR

import add2
from support import assert_same, run

pytestmark = pytest.mark.filterwarnings("error")


def scopes_of(optimizer):
    """Gains an item at each step: whether the step was fused."""
    seen = []
    optimizer.register_step_pre_hook(lambda *_: seen.append(add2._C.fuse_is_recording()))
    return seen


@pytest.mark.parametrize("kind", [SGD, AdamW, LBFGS])
@pytest.mark.parametrize("scheduler_first", [False, True])
def test_it_takes_eagers_steps_with_a_closure_and_a_scheduler(kind, scheduler_first, device):
    def train(fuse):
        torch.manual_seed(0)
        model, x = nn.Linear(8, 8, device=device), torch.randn(4, 8, device=device)
        optimizer = kind(model.parameters(), lr=0.1)
        scheduler = StepLR(optimizer, 1) if scheduler_first else None
        assert fuse(optimizer) is optimizer and type(optimizer) is kind
        scheduler, scopes = scheduler or StepLR(optimizer, 1), scopes_of(optimizer)

        def closure():
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            return loss

        for _ in range(2):
            loss = optimizer.step(closure)
            scheduler.step()
        assert scopes == [fuse is add2.fuse] * 2
        return loss.detach(), model.weight.detach()

    for pair in zip(train(add2.fuse), train(lambda x: x), strict=True):
        assert_same(*pair)


def test_a_gradient_scaler_sees_the_signature_and_skips_an_overflow():
    weight = nn.Parameter(torch.ones(3))
    optimizer = SGD([weight], lr=0.5)
    signature = inspect.signature(optimizer.step)
    scopes, scaler = scopes_of(add2.fuse(optimizer)), torch.amp.GradScaler("cpu")
    assert inspect.signature(optimizer.step) == signature
    for factor in (1, torch.inf):
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scopes == [True] and weight.tolist() == [0.5] * 3


def test_it_is_copied_saved_and_freed_as_before():
    weight = nn.Parameter(torch.ones(3))
    weight.grad = torch.ones(3)
    optimizer = AdamW([weight])
    scheduler = StepLR(optimizer, 1)
    add2.fuse(add2.fuse(optimizer)).step()
    scopes = scopes_of(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert scopes == [True] and b"add2" not in pickle.dumps(optimizer)
    for twin in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert_same(twin.state_dict()["state"][0]["exp_avg"], optimizer.state[weight]["exp_avg"])
    gc.disable()
    try:
        alive = weakref.ref(optimizer)
        del optimizer, scheduler
        assert alive() is None
    finally:
        gc.enable()


def test_a_step_may_take_a_model_and_an_optimizer_may_be_callable():
    class Average(SGD):
        def __call__(self):
            pass

        def step(self, model=None):
            return model and len(list(model.parameters()))

    model = nn.Linear(2, 2)
    optimizer = add2.fuse(Average(model.parameters()))
    assert (optimizer.step(model), optimizer.step()) == (2, None)


def test_a_hook_may_name_a_variable_that_is_assigned_later():
    optimizer, seen = add2.fuse(SGD([torch.ones(1)])), []
    optimizer.register_step_post_hook(lambda *_: seen.append(later if seen else 0))
    optimizer.step()
    later = 1
    optimizer.step()
    assert seen == [0, 1]


def test_a_scheduler_accepts_a_method_that_was_put_on_the_instance():
    optimizer = SGD([torch.ones(1)])
    optimizer.step = types.MethodType(lambda _: add2._C.fuse_is_recording(), optimizer)
    StepLR(add2.fuse(optimizer), 1)
    assert optimizer.step()


def test_a_closure_shares_its_attributes_with_the_step():
    class Counting(SGD):
        def step(self, closure):
            closure.is_first = True
            super().step(closure)
            return closure.scopes

    def closure():
        closure.scopes = [closure.is_first, add2._C.fuse_is_recording()]

    assert add2.fuse(Counting([torch.ones(1)])).step(closure) == [True, False]


def test_a_step_may_name_a_proxy_of_an_object_that_is_gone():
    class Reporting(SGD):
        def step(self, is_verbose=False):
            return self.model if is_verbose else super().step()

    optimizer = add2.fuse(Reporting([torch.ones(1)]))
    optimizer.model = weakref.proxy(nn.ReLU())
    assert optimizer.step() is None


def test_a_wrappers_step_may_be_a_property():
    class Wrapper(torch.optim.Optimizer):
        step = property(lambda self: self.inner.step)

        def __init__(self, inner):
            self.inner = inner

    assert add2.fuse(Wrapper(SGD([torch.ones(1)]))).step(lambda: 3) == 3


def test_an_inherited_step_hides_no_other_from_a_subclass():
    class Named(SGD):
        pass

    class Frozen(SGD):
        def step(self):
            return "frozen"

    SGD([torch.ones(1)])  # Or torch itself would put a wrapper of `step` on the subclass.
    add2.fuse(Named([torch.ones(1)]))
    assert type("Both", (Named, Frozen), {})([torch.ones(1)]).step() == "frozen"


def test_the_command_fuses_every_optimizer(tmp_path):
    (tmp_path / "program.py").write_text(
        "import torch, add2\n"
        "optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])\n"
        "optimizer.register_step_pre_hook(lambda *_: print(add2._C.fuse_is_recording()))\n"
        "optimizer.step()\n"
    )
    assert run(sys.executable, "-m", "add2", "run", "--fuse", tmp_path / "program.py") == "True\n"
