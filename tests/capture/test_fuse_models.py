"""add2.fuse(module) is that module, and whole models keep every bit."""

import copy
import gc
import io
import pickle
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import add2
from add2 import _runtime
from support import ROOT, assert_same, kernels_run, recording_everything, run_python

pytestmark = pytest.mark.filterwarnings("error:add2")


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.gain = nn.Linear(16, 16), nn.Parameter(torch.randn(16))

    def forward(self, x):
        return x + self.mix(x) * self.gain * (1 if self.training else 2)


def model_of(layers, device="cpu"):
    torch.manual_seed(0)
    return nn.Sequential(*(Layer() for _ in range(layers))).to(device)


def planned(work):
    return add2._C.fuse_log(work).kernels


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_it_is_the_module(device):
    plain, model = model_of(2), add2.fuse(model_of(2))
    assert type(model) is nn.Sequential and add2.fuse(model) is model
    assert list(nn.ModuleDict({"x": model}).state_dict()) == [f"x.{x}" for x in plain.state_dict()]
    x = torch.randn(3, 16, dtype=torch.float64, device=device)
    for each in (plain, model):
        each.to(device, torch.float64).eval()
    assert_same(model(x).detach(), plain(x).detach())
    assert planned(lambda: model(x)) and not planned(lambda: model.__wrapped__(x))
    assert list(model.__wrapped__.state_dict()) == list(plain.state_dict())
    assert "2 times" in model.explain(x) and len(model.foreach([x, x])) == 2


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        saved_and_loaded,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model._replicate_for_data_parallel(),
    ],
)
def test_a_copy_is_fused_and_runs_its_own_layers(duplicate):
    model, x = add2.fuse(model_of(2)), torch.randn(3, 16)
    twin, expected = duplicate(model), model(x).detach()
    model[0] = nn.Identity()
    assert_same(twin(x).detach(), expected)
    assert len(planned(lambda: twin(x))) == 2 and "2 times" in twin.explain(x)


def test_a_pickle_opens_without_add2(tmp_path):
    torch.save(add2.fuse(nn.Sequential(nn.LSTM(2, 2), nn.Linear(2, 2))), tmp_path / "model.pt")
    code = """
        import sys, torch
        sys.modules["add2"] = None
        print(torch.load(sys.argv[1], weights_only=False)[1](torch.ones(2)).shape)
    """
    assert run_python(code, tmp_path / "model.pt") == "torch.Size([2])\n"


def test_a_module_that_an_earlier_release_pickled_is_migrated():
    """The file is `torch.save(add2.fuse(model_of(2)), ...)` by add2 0.3.0."""
    model, x = torch.load(ROOT / "tests/stored/module-0.3.0.pt", weights_only=False), torch.ones(16)
    assert_same(model(x).detach(), model_of(2)(x).detach())
    assert "2 times" in model.explain(x) and not planned(lambda: model.__wrapped__(x))
    assert vars(model).keys() == vars(add2.fuse(model_of(2))).keys()
    assert b"add2." not in pickle.dumps(model)


def test_del_frees_it_at_once():
    gc.disable()
    try:
        model = add2.fuse(model_of(2))
        model(torch.ones(16))
        weight = weakref.ref(model[0].gain)
        del model
        assert weight() is None
    finally:
        gc.enable()
    assert "2 times" in add2.fuse(model_of(2)).explain(torch.ones(16))


def test_a_shallow_copy_has_its_own_attributes_and_a_patched_class_is_followed(monkeypatch):
    model, x = add2.fuse(nn.Dropout(1.0)), torch.ones(3)
    assert (copy.copy(model).eval()(x).sum(), model(x).sum()) == (3, 0)
    monkeypatch.setattr(nn.Dropout, "forward", lambda self, x: x * 2 + 1)
    assert model(x).sum() == 9 and planned(lambda: model(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_it_can_be_scripted_and_traced():
    model, x = add2.fuse(model_of(2)), torch.ones(16)
    lazy = torch.fx._lazy_graph_module._LazyGraphModule.from_graphmodule(
        torch.fx.symbolic_trace(model)
    )
    for form in (torch.jit._script.script(model), add2.fuse(lazy)):
        assert_same(form(x).detach(), model(x).detach())


def test_other_modules_are_untouched():
    add2.fuse(model_of(1))
    other, named = model_of(1), add2.fuse(nn.ModuleDict({"explain": nn.ReLU()}))
    assert not planned(lambda: other(torch.ones(16)))
    assert not any(hasattr(x, "__wrapped__") for x in (other, type(other)))
    assert all(hasattr(other, name) for name in dir(other)) and "foreach" in dir(named)
    assert type(named.explain) is nn.ReLU


def test_a_mixins_method_and_a_compiled_submodule_keep_their_names():
    class Mixin:
        def explain(self):
            return "its own"

    class Explained(Layer, Mixin):
        pass

    class Holder(nn.Module):
        def __init__(self):
            super().__init__()
            self.explain = nn.ReLU()

        def forward(self, x):
            return self.explain(x)

    add2.fuse(model_of(1)[0])  # That gives Layer an `explain`, which comes before the mixin's.
    assert add2.fuse(Explained()).explain() == Explained().explain() == "its own"
    for model in (add2.fuse(Holder()), Holder()):
        assert torch.compile(model, backend="eager", fullgraph=True)(-torch.ones(1)) == 0


def test_dynamo_traces_the_attributes_of_fused_and_unfused_modules():
    fused, other, x = add2.fuse(Layer()), Layer(), torch.ones(16)

    def function(x):
        return fused.__wrapped__(x) + hasattr(other, "explain")

    assert torch.equal(torch.compile(function, backend="eager", fullgraph=True)(x), fused(x))


def test_every_way_into_the_model_is_fused():
    class Coder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = model_of(1), model_of(2)

        def decode(self, x):
            return self.decoder(x)

        def forward(self, x):
            return checkpoint(self.encoder, x, use_reentrant=False, early_stop=False)

    model, x = add2.fuse(Coder()), torch.ones(16, requires_grad=True)
    assert len(planned(lambda: model.decode(x))) == 2
    assert len(planned(lambda: model.encoder(x))) == 1
    result = model(x)
    assert ["mul", "mul", "add"] in [x.operators for x in planned(result.sum().backward)]


def test_a_callable_object_keeps_its_attributes():
    class Pipeline:
        scale = 2

        def to(self, dtype):
            self.dtype = dtype
            return self

        def __call__(self, x):
            return (x * self.scale + 1).to(self.dtype)

    fused = add2.fuse(Pipeline()).to(torch.half)
    fused.scale = 3
    assert fused(torch.ones(2)).tolist() == [4, 4] and fused.dtype == torch.half
    assert planned(lambda: fused(torch.ones(2)))
    copy.copy(fused).scale = 4
    assert fused.scale == 3


def test_compiling_other_modules_is_unchanged():
    """transformers' layers override __call__, so Dynamo reads what `fuse` has put on nn.Module."""
    graphs = []
    add2.fuse(model_of(1))
    for i in range(2):
        wrapping = {"__call__": lambda self, x: nn.Module.__call__(self, x)}
        model = nn.Sequential(type(f"Layer{i}", (Layer,), wrapping)())
        model = add2.fuse(model) if i % 2 else model
        torch.compiler.reset()
        torch.compile(model, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)(
            torch.ones(16)
        )
    assert len(graphs) == 2


def test_what_was_pickled_of_a_fused_module_still_opens():
    stored = b"cadd2._fused\nFused\n(" + pickle.dumps(nn.ReLU(), 2)[2:-1] + b"tR."
    assert pickle.loads(stored)(torch.tensor([-1.0, 2])).tolist() == [0, 2]


@pytest.mark.parametrize(
    "compile", [torch.compile, lambda x, **_: torch.export.export(x, (torch.ones(3, 16),)).module()]
)
def test_it_can_be_compiled_and_exported(compile):
    model, x = add2.fuse(model_of(2)), torch.randn(3, 16)
    assert_same(compile(model, backend="eager", fullgraph=True)(x).detach(), model(x).detach())


def test_data_parallel_training(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        models, x = [model_of(3), add2.fuse(model_of(3))], torch.randn(3, 16)
        for model in map(nn.parallel.DistributedDataParallel, models):
            for _ in range(3):
                model(x).square().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    for pair in zip(*(x.parameters() for x in models), strict=True):
        assert_same(*(x.grad for x in pair))


def test_equal_layers_share_a_kernel_at_any_length(device):
    model = add2.fuse(model_of(30, device).eval())
    with torch.no_grad():
        kernels = [
            x
            for n in (3, 17, 40)
            for x in planned(lambda n=n: model(torch.ones(n, 16, device=device)))
        ]
    assert len(kernels) == 90 and len({x.source for x in kernels}) == 1


def test_on_the_cpu_a_model_waits_for_no_kernel_until_one_pays(monkeypatch):
    started = []
    start = _runtime.start
    monkeypatch.setattr(_runtime, "start", lambda *job: started.append(start(*job)) or started[-1])
    model, x = add2.fuse(model_of(2).requires_grad_(False)), torch.ones(1 << 16, 16)
    with recording_everything(inexact=False):
        model(x)
        assert not started
        while not started:
            model(x)
        started[0].result()
        assert kernels_run(lambda: model(x)) == 2


def test_a_warm_call_runs_no_python_of_ours_but_its_entries(device):
    net, x = model_of(3, device), torch.ones(3, 16, device=device)
    model = add2.fuse(lambda x: net(x))
    add2._C.fuse_rig(False)
    for _ in range(2):
        model(x).sum().backward()
    called = []
    sys.setprofile(
        lambda frame, event, _: event == "call" and called.append(frame.f_globals["__name__"])
    )
    try:
        model(x).sum().backward()
    finally:
        sys.setprofile(None)
    # Once any test has used replay, its hooks on modules and on the backward pass stay in place.
    ours = {
        x
        for x in called
        if x.startswith("add2") and not x.startswith(("add2._replay", "add2._regions"))
    }
    assert ours == {"add2._fused", "add2._fused_modules"}


def test_attentions_fast_path_is_eagers(device):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, device=device).eval()
    x = torch.randn(2, 5, 16, device=device)
    with torch.no_grad():
        expected = layer(x)
        assert_same(add2.fuse(layer)(x), expected)
        assert "_transformer_encoder_layer_fwd" in layer.explain(x)


def pretrained(kind, name, device):
    transformers = pytest.importorskip("transformers")
    try:
        return getattr(transformers, kind).from_pretrained(name).to(device)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")


def small_qwen(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(
        vocab_size=12000, num_hidden_layers=2, num_attention_heads=4, **sizes
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device)


def smol(device):
    return pretrained("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", device)


def logits_of(model, *inputs, **options):
    options |= {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(*inputs, do_sample=False, **options).logits)


@pytest.mark.slow
@pytest.mark.parametrize("make", [small_qwen, smol])
def test_generation(make, device):
    model, ids = make(device).eval(), torch.randint(5, 999, (2, 9), device=device)
    expected = logits_of(model, ids)
    add2.fuse(model)
    for _ in range(2):
        assert_same(logits_of(model, ids), expected)
    assert len(model.explain(ids).splitlines()) <= 20


@pytest.mark.slow
def test_transcription(device):
    model = pretrained("WhisperForConditionalGeneration", "openai/whisper-tiny", device)
    sound = torch.randn(1, 80, 3000, device=device)
    expected = logits_of(model, sound, language="en")
    assert_same(logits_of(add2.fuse(model), sound, language="en"), expected)


@pytest.mark.slow
@pytest.mark.parametrize("make", [small_qwen, smol])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_lora_with_accumulation(make, checkpoints, device):
    peft = pytest.importorskip("peft")

    def train(fuse):
        torch.manual_seed(0)
        base = fuse(make(device))
        if checkpoints:
            base.gradient_checkpointing_enable()
        model = peft.get_peft_model(
            base, peft.LoraConfig(lora_dropout=0.1, target_modules="all-linear")
        )
        weights = [x for x in model.train().parameters() if x.requires_grad]
        optimizer = torch.optim.AdamW(weights, 1e-2)
        for step in range(4):
            ids = torch.randint(5, 999, (2, 64 if device == "cuda" else 4), device=device)
            model(ids, labels=ids, use_cache=False).loss.backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
        return [x.detach() for x in weights]

    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        for pair in zip(train(add2.fuse), train(lambda model: model), strict=True):
            assert_same(*pair)
