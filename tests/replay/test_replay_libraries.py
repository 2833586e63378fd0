"""Replay under the libraries that own the training loop, or wrap the model."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import add2
from add2._replay import counters
from emulator import replaying_on
from programs import WIDTH, Model, assert_as_eager, differences, reasons, replays

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:add2")]
STEPS = 12
KINDS = "bert", "gpt2", "t5", "llama with lora"


def compare(train, device):
    """`train(fuse)` returns a model. This returns how many passes were replayed."""
    states = []
    for fuse in (lambda x: x, lambda x: add2.fuse(x, replay=True)):
        counters.reset()
        torch.manual_seed(0)
        with replaying_on(device):
            states.append(list(train(fuse).state_dict().values()))
    assert not differences(*states)
    return replays()


@pytest.mark.parametrize(
    ("kind", "device"),
    [
        ("llama with lora", "cpu"),
        *(pytest.param(x, "cuda", marks=pytest.mark.cuda) for x in KINDS),
    ],
)
def test_the_trainer_of_transformers(kind, device, tmp_path):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 3, "vocab_size": 64}
    sizes |= {"intermediate_size": 64, "d_ff": 64, "decoder_start_token_id": 0, "use_cache": False}
    auto = {"bert": "AutoModelForMaskedLM", "t5": "AutoModelForSeq2SeqLM"}.get(
        kind, "AutoModelForCausalLM"
    )

    def train(fuse):
        config = transformers.AutoConfig.for_model(kind.split()[0], **sizes)
        model = getattr(transformers, auto).from_config(config)
        if "lora" in kind:
            lora = peft.LoraConfig(r=4, lora_dropout=0.1, target_modules="all-linear")
            model = peft.get_peft_model(model, lora)
        rows = [{"input_ids": x, "labels": x} for x in torch.randint(1, 64, (4 * STEPS + 2, 8))]
        options = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            num_train_epochs=1,
            bf16=True,
            use_cpu=device == "cpu",
            save_strategy="no",
            report_to=[],
            remove_unused_columns=False,
        )
        transformers.Trainer(fuse(model), options, train_dataset=rows).train()
        return model

    assert min(compare(train, device)) > 0, reasons()


def test_lightning(device, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(batch).square().mean()

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def train(fuse):
        batches = torch.utils.data.DataLoader(torch.randn(8 * STEPS + 3, WIDTH), batch_size=8)
        trainer = lightning.Trainer(
            accelerator=device, devices=1, precision="bf16-mixed", max_epochs=2, logger=False,
            enable_checkpointing=False, default_root_dir=tmp_path,
        )  # fmt: skip
        trainer.fit(task := fuse(Task()), batches, batches)
        return task

    assert min(compare(train, device)) > 0, reasons()


@pytest.fixture
def one_rank(device):
    dist.init_process_group(
        "gloo" if device == "cpu" else "nccl", store=dist.HashStore(), rank=0, world_size=1
    )
    yield
    dist.destroy_process_group()


def test_ddp(device, one_rank):
    def program(loop):
        model, loop.model = loop.model, nn.parallel.DistributedDataParallel(loop.model)
        loop.steps()
        with loop.model.no_sync():
            loop.loss().backward()
        loop.steps(1)
        loop.model = model
        return replays()

    assert assert_as_eager(program, device) == (12, 12)


@pytest.mark.parametrize("unit", ["block", "model"])
def test_fsdp(unit, device, one_rank):
    """A block that is a unit of its own has FSDP's hooks, and so runs fused."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def train(fuse):
        model, mesh = fuse(Model().to(device)), init_device_mesh(device, (1,))
        for module in [*model.blocks, model] if unit == "block" else [model]:
            fully_shard(module, mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(STEPS):
            model(torch.randn(8, WIDTH, device=device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return nn.ParameterList(x.to_local().detach() for x in model.parameters())

    forward, _ = compare(train, device)
    if unit == "block":
        assert not forward and set(reasons()) > {counters.WARMING_UP}
    elif device == "cuda":  # Only a caching allocator gives gathered weights the same addresses.
        assert forward > 0, reasons()
