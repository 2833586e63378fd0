"""Random training loops under `fuse(model, replay=True)`, against eager mode.

Each loop draws a model, a precision and a usual kind of step, and has other events at random steps.
On the CPU the CUDA graphs are emulated. The output names the seed of each loop that differs.
"""

import argparse
import copy
import random
import sys
import time
import traceback
from contextlib import nullcontext
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))  # For jobs.py.
sys.path.insert(0, str(Path(__file__).parents[1]))  # For support.py.
sys.path.insert(0, str(Path(__file__).parent))

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import add2
from add2._regions import region
from add2._replay import cache, counters
from emulator import replaying_on
from jobs import deterministic_algorithms
from programs import WIDTH, Loop, Model, differences, differentiable_gradients, replays

_traces = set()  # Kept for the next loops of the same model.

LAYERS = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "dropout": lambda: nn.Dropout(0.2),
    "gelu": nn.GELU,
}


def attention(x, y, dropout=0.0):
    # Without the copy, torch's own kernel faults on a slice that starts at an odd address.
    x, y = (z.to(x.dtype, copy=True).unflatten(1, (2, -1)).transpose(0, 1)[None] for z in (x, y))
    return F.scaled_dot_product_attention(x, y, y, None, dropout)[0].transpose(0, 1).flatten(1)


# Each takes the latest value and an earlier one.
FUNCTIONS = {
    "add": lambda x, y: x + y,
    "gate": lambda x, y: x * y.sigmoid(),
    "in place": lambda x, y: (x * 0.5).add_(y).relu_(),
    "rotate": lambda x, y: torch.cat((-x[:, WIDTH // 2 :], y[:, : WIDTH // 2]), 1),
    "softmax": lambda x, y: (x @ y.T.to(x.dtype)).softmax(-1).to(y.dtype) @ y,
    "noise": lambda x, y: x + 0.1 * torch.rand_like(y),
    "detach": lambda x, y: x - 0.5 * y.detach(),
    "attention": attention,
    "attention with dropout": partial(attention, dropout=0.2),
}
ENDINGS = {
    "residual": lambda x, y: x + y,
    "saved": lambda x, y: y.tanh(),
    "transposed": lambda x, y: (x + y).T.contiguous().T,
    "slice": lambda x, y: torch.cat((x, y), 1)[:, 3 : 3 + WIDTH],
}


class RandomBlock(nn.Module):
    def __init__(self, recipe, ending):
        super().__init__()
        self.recipe, self.ending, self.scale = recipe, ending, 0.5
        self.layers = nn.ModuleList(LAYERS[name]() for name, _ in recipe if name in LAYERS)

    def forward(self, x, context):
        values, layers = [context, x], iter(self.layers)
        for name, other in self.recipe:
            step = next(layers) if name in LAYERS else partial(FUNCTIONS[name], y=values[other])
            values.append(step(values[-1]))
        return ENDINGS[self.ending](x, values[-1] * self.scale)


def draw_model(draw):
    names = ["linear", *draw.choices([*LAYERS, *FUNCTIONS, "linear", "add"], k=draw.randint(6, 9))]
    recipe = tuple((name, draw.randrange(i + 2)) for i, name in enumerate(names))
    ending, kind = draw.choice(list(ENDINGS)), draw.choice(["blocks"] * 4 + ["whole", "shared"])

    def make():
        model = Model(partial(RandomBlock, recipe, ending), depth=2)
        if kind == "whole":
            del model.spare
        if kind == "shared":
            model.blocks[1] = model.blocks[0]
        return model

    return make


class Run:
    """One side of a comparison. Both sides draw the same events, which are its public methods."""

    def __init__(self, seed, loops_per_model, device, is_replayed):
        self._draw, draw = random.Random(f"events {seed}"), random.Random(seed // loops_per_model)
        self._loop = Loop(device, is_replayed, draw_model(draw))
        self._has_attention = any("attention" in x for x, _ in self._loop.model.blocks[0].recipe)
        self._dtype = draw.choice([None, None, torch.bfloat16, torch.float16])
        self._scaler = torch.amp.GradScaler(device, 4, enabled=self._dtype == torch.float16)
        self._rows, self._undo, self.events = 8, [], []

    def _losses(self, *rows, **options):
        device, loop = self._loop.device, self._loop
        with torch.autocast(device, self._dtype, enabled=bool(self._dtype)):
            losses = [loop.loss(loop.batch(n or self._rows), **options) for n in rows or [0]]
        return [self._scaler.scale(x) for x in losses]

    def _block(self):
        return self._draw.choice(self._loop.model.blocks)

    def _change(self, undo):
        self._undo.append(undo)
        self.plain()

    def plain(self):
        self._losses()[0].backward()

    def accumulation(self):
        self.plain(), self.plain()

    def two_forward_passes(self):
        sum(self._losses(0, self._draw.choice([0, 0, 4]))).backward()

    def two_autocast_blocks(self):
        losses = self._losses() + self._losses()
        for loss in self._draw.sample(losses, 2):
            loss.backward()

    def retain_graph(self):
        (loss,) = self._losses()
        loss.backward(retain_graph=True)
        self.plain()
        loss.backward()

    def kept_graph(self):
        self._kept = self._losses()
        self.plain()

    def create_graph(self):
        weights = [x for x in self._loop.model.parameters() if x.requires_grad]
        (loss,) = self._losses()
        found = differentiable_gradients(loss, weights)
        self._loop.see(found)
        if not self._has_attention:  # Its kernels have no second derivative.
            loss = loss + 0.01 * sum(x.square().mean() for x in found if x is not None)
        loss.backward()

    def some_gradients(self):
        weight = self._draw.choice([x for x in self._loop.model.parameters() if x.requires_grad])
        self._losses()[0].backward(inputs=[weight])

    def reentrant_checkpoint(self):
        self._losses(call=partial(checkpoint, use_reentrant=True))[0].backward()

    def checkpoint(self):
        self._losses(call=partial(checkpoint, use_reentrant=False))[0].backward()

    def evaluation(self):
        losses = self._losses()
        self._loop.model.eval()
        with self._draw.choice([torch.no_grad, torch.inference_mode])():
            for _ in range(self._draw.choice([1, 6])):
                self._losses()
        self._loop.model.train()
        losses[0].backward()

    def short_batch(self):
        self._losses(self._draw.randint(2, 7))[0].backward()

    def other_batch_size(self):
        self._rows = 12 - self._rows
        self.plain()

    def freeze(self):
        self._change(self._draw.choice(self._block().layers).requires_grad_(False).requires_grad_)

    def attribute(self):
        block = self._block()
        block.scale = self._draw.choice([0.25, 1.0])
        self._change(partial(setattr, block, "scale", 0.5))

    def hook(self):
        module = self._draw.choice([block := self._block(), *block.layers])
        hook = self._draw.choice(
            [lambda *args: args[2] * 1.5, lambda *args: self._loop.see(args[2])]
        )
        self._change(module.register_forward_hook(hook).remove)

    def gradient_hook(self):
        if (weight := self._block().layers[0].weight).requires_grad:
            self._undo.append(weight.register_hook(lambda x: x * 0.5).remove)
        self.plain()

    def undo(self):
        while self._undo:
            self._undo.pop()()
        self.plain()

    def load_state_dict(self):
        state = copy.deepcopy(self._loop.model.state_dict())
        self._loop.model.load_state_dict(
            {k: x * 1 if x.dim() == 0 else x * 0.9 for k, x in state.items()}
        )
        self.plain()

    def moved_weight(self):
        weight = self._block().layers[0].weight
        weight.data = weight.data.clone()
        self.plain()

    def dropped_graphs(self):
        losses = self._losses()
        for record in cache.records():
            record.drop_graphs()
        losses[0].backward()

    def outcome(self):
        loop, draw = self._loop, self._draw
        others = [x for x in vars(Run) if not x.startswith("_") and x != "outcome"]
        usual = draw.choice(["plain"] * 5 + ["two_forward_passes", "reentrant_checkpoint"])
        for step in range(draw.randint(12, 18)):
            self.events.append(
                draw.choice(others) if draw.random() < 0.05 + 0.3 * (step > 4) else usual
            )
            getattr(self, self.events[-1])()
            loop.see([x.grad for x in loop.model.parameters()])
            self._scaler.step(loop.optimizer)
            self._scaler.update()
            loop.optimizer.zero_grad(set_to_none=draw.random() < 0.8)
        return loop.outcome()


def check(seed, device, loops_per_model=1):
    """Raises if the loop differs from eager's. Returns how many passes were replayed."""
    counters.reset()
    is_deterministic = random.Random(f"mode {seed // loops_per_model}").random() < 0.25
    with replaying_on(device), deterministic_algorithms() if is_deterministic else nullcontext():
        expected = Run(seed, loops_per_model, device, is_replayed=False).outcome()
        with add2.enabled(device):
            actual = (run := Run(seed, loops_per_model, device, is_replayed=True)).outcome()
    if seed % loops_per_model == 0:
        _traces.clear()
    _traces.update(x for shared in region._shared.values() for x in shared.traces)
    failed = [
        x.text for counts in counters.counts() for x in counts.not_replayed if "failed:" in x.text
    ]
    found = differences(actual, expected)
    assert not found and not failed, (
        f"values {found[:5]} of {len(actual)}, {failed}, in {run.events}"
    )
    return replays()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--loops", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="that of the first loop")
    parser.add_argument(
        "--loops-per-model", type=int, default=1, help="a new model has to compile its kernels"
    )
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    options = parser.parse_args()
    torch.set_num_threads(1)
    end, failed, passed = time.monotonic() + options.seconds, [], []
    for seed in range(options.seed, options.seed + options.loops):
        if time.monotonic() > end:
            break
        try:
            passed.append(check(seed, options.device, options.loops_per_model))
        except Exception:
            failed.append(seed)
            print(f"seed {seed}: {traceback.format_exc(limit=-6)}", flush=True)
    forward, backward = (sum(x[i] for x in passed) for i in range(2))
    print(
        f"{len(passed)} loops were eager's, {sum(min(x) > 0 for x in passed)} of them with "
        f"replays: {forward} forward and {backward} backward. {len(failed)} failed: {failed}"
    )
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
