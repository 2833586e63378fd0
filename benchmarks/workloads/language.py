"""Language models from transformers. The large ones have fewer layers than their namesakes."""

from typing import Any

import torch
from torch import Tensor, nn

from .common import Setup, Workload, trainable, trained_state, training

_TINY = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 128}


def _causal_model(kind: str, dtype: torch.dtype, **settings: Any) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings), dtype=dtype)


def _qwen(setup: Setup, kind: str, layers: int, vocabulary: int = 151936, **settings: Any) -> Any:
    """In bf16, and as wide as Qwen3-0.6B."""
    full = {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "num_hidden_layers": layers,
        "vocab_size": vocabulary,
    }
    tiny = _TINY | {"intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 16}
    settings = setup.size(full, tiny) | settings
    return _causal_model(kind, torch.bfloat16, tie_word_embeddings=True, **settings)


def _bert(setup: Setup, classes: int) -> Any:
    from transformers import BertConfig, BertForSequenceClassification

    sizes = setup.size({}, _TINY | {"intermediate_size": 64})
    return BertForSequenceClassification(BertConfig(num_labels=classes, **sizes))


def _with_lora(model: Any, **settings: Any) -> Any:
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=16, lora_dropout=0.05, **settings))


def _tokens(setup: Setup, model: Any, batch: int, length: int) -> Tensor:
    return torch.randint(1, model.config.vocab_size, setup.size((batch, length), (2, 16)))


def _padded(ids: Tensor, on_the_left: bool = False) -> dict[str, Tensor]:
    """Up to half of each row becomes padding, which is token 0."""
    batch, length = ids.shape
    padding = torch.randint(length // 2 + 1, (batch, 1))
    place = torch.arange(length)
    is_token = place >= padding if on_the_left else place < length - padding
    return {"input_ids": ids.where(is_token, 0), "attention_mask": is_token.long()}


def _train_in_bf16(setup: Setup, model: Any, rate: float, **batch: Tensor) -> Workload:
    model = setup.fuse(model)

    def compute_loss() -> Tensor:
        with setup.autocast():
            return model(**batch).loss

    return training(
        model, setup.optimizer(torch.optim.AdamW, trainable(model), lr=rate), compute_loss
    )


def finetune_bert(setup: Setup) -> Workload:
    """BERT-base on padded text, with fp16 autocast, a gradient scaler and a warm-up schedule."""
    model = setup.fuse(_bert(setup, classes=3).train())
    batch = _padded(_tokens(setup, model, 32, 256))
    labels = torch.randint(3, (len(batch["input_ids"]),))
    optimizer = setup.optimizer(torch.optim.AdamW, model.parameters(), lr=2e-5)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=100)
    # From the default scale, the first steps could overflow and skip the optimizer.
    scaler = torch.amp.GradScaler(setup.device, init_scale=2.0**10)
    weights = trainable(model)

    def step() -> list[Tensor]:
        with setup.autocast(torch.float16):
            loss = model(**batch, labels=labels).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(weights, 1.0)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        optimizer.zero_grad()
        return [loss.detach()]

    return Workload(step, trained_state(model))


def finetune_with_checkpoints(setup: Setup) -> Workload:
    """fp32 LoRA adapters on a bf16 Qwen3, whose layers are recomputed in the backward pass."""
    base = _qwen(setup, "qwen3", layers=8, use_cache=False)
    base.gradient_checkpointing_enable({"use_reentrant": False})
    model = _with_lora(base, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    batch = _padded(_tokens(setup, base, 4, 768))
    labels = batch["input_ids"].where(batch["attention_mask"].bool(), -100)
    return _train_in_bf16(setup, model, 2e-4, **batch, labels=labels)


def train_experts(setup: Setup) -> Workload:
    """Qwen3-MoE with its load-balancing loss. The weights are bf16, so there is no autocast."""
    model = _qwen(
        setup,
        "qwen3_moe",
        layers=4,
        vocabulary=32000,
        num_experts=setup.size(32, 4),
        num_experts_per_tok=setup.size(8, 2),
        moe_intermediate_size=setup.size(384, 32),
        norm_topk_prob=True,
        output_router_logits=True,
        use_cache=False,
    )
    ids = _tokens(setup, model, 8, 1024)
    model = setup.fuse(model)
    optimizer = setup.optimizer(torch.optim.AdamW, model.parameters(), lr=1e-4)
    return training(model, optimizer, lambda: model(input_ids=ids, labels=ids).loss)


def score_with_deltanet(setup: Setup) -> Workload:
    """The log-probability of each token under Qwen3-Next: three DeltaNet layers, then attention."""
    heads, head_size = setup.size((16, 128), (2, 16))
    model = _qwen(
        setup,
        "qwen3_next",
        layers=4,
        vocabulary=32000,
        layer_types=["linear_attention"] * setup.size(3, 1) + ["full_attention"],
        mlp_only_layers=list(range(4)),
        linear_num_key_heads=heads,
        linear_num_value_heads=heads,
        linear_key_head_dim=head_size,
        linear_value_head_dim=head_size,
    )
    ids = _tokens(setup, model, 8, 1024)
    model = setup.fuse(model.eval())

    def step() -> list[Tensor]:
        with torch.inference_mode():
            logits = model(input_ids=ids, use_cache=False).logits
            scores = torch.log_softmax(logits[:, :-1].float(), dim=-1)
            return [scores.gather(-1, ids[:, 1:].unsqueeze(-1))]

    return Workload(step)


def generate(setup: Setup) -> Workload:
    """Top-p sampling with a growing cache, from Qwen3 with LoRA on its queries and values."""
    base = _qwen(setup, "qwen3", layers=8)
    prompts = _padded(_tokens(setup, base, 16, 256), on_the_left=True)
    # A new adapter is zero by default, and a trained one is not.
    model = _with_lora(
        base, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", init_lora_weights=False
    )
    model = setup.fuse(model.eval())

    def step() -> list[Tensor]:
        result = model.generate(
            **prompts,
            max_new_tokens=setup.size(10, 3),
            do_sample=True,
            temperature=0.7,
            top_p=0.9,
            repetition_penalty=1.1,
            pad_token_id=0,
            # The tokens alone would hide a small change in the logits.
            output_logits=True,
            return_dict_in_generate=True,
        )
        return [result.sequences, result.logits[-1]]

    return Workload(step)


def gpt2_step(setup: Setup) -> Workload:
    sizes = setup.size({}, _TINY | {"bos_token_id": 0, "eos_token_id": 0})
    model = _causal_model("gpt2", torch.float32, use_cache=False, **sizes)
    ids = _tokens(setup, model, 8, 512)
    return _train_in_bf16(setup, model, 1e-4, input_ids=ids, labels=ids)


def bert_step(setup: Setup) -> Workload:
    model = _bert(setup, classes=2)
    ids = _tokens(setup, model, 32, 128)
    return _train_in_bf16(setup, model, 1e-4, input_ids=ids, labels=torch.randint(2, (len(ids),)))


def lora_step(setup: Setup) -> Workload:
    base = _qwen(setup, "qwen3", layers=12, use_cache=False)
    ids = _tokens(setup, base, 2, 512)
    model = _with_lora(base, target_modules="all-linear")
    return _train_in_bf16(setup, model, 1e-4, input_ids=ids, labels=ids)
