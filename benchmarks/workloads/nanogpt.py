"""A GPT in plain PyTorch, trained in the manner of nanoGPT."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .common import Setup, Workload, training

DROPOUT = 0.1


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(DROPOUT)

    def attend(self, x: Tensor) -> Tensor:
        parts = self.qkv(x).chunk(3, dim=-1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(
            query, key, value, dropout_p=DROPOUT if self.training else 0, is_causal=True
        )
        return self.projection(mixed.transpose(1, 2).flatten(2))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attend(self.attention_norm(x)))
        return x + self.dropout(self.down(F.gelu(self.up(self.mlp_norm(x)))))


class GPT(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(length, width)
        self.dropout = nn.Dropout(DROPOUT)
        self.layers = nn.Sequential(*(Layer(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)

    def forward(self, ids: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The logits are returned with the loss, so they have to be stored."""
        positions = torch.arange(ids.shape[1], device=ids.device)
        hidden = self.layers(self.dropout(self.tokens(ids) + self.positions(positions)))
        logits = F.linear(self.norm(hidden), self.tokens.weight)
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def pretrain(setup: Setup) -> Workload:
    """124M weights, with a new batch at every step, and weight decay on the matrices only."""
    batch, length, vocabulary = setup.size((8, 512, 50304), (2, 16, 128))
    model = setup.fuse(GPT(vocabulary, length, *setup.size((768, 12, 12), (32, 2, 2))))
    groups = [
        {"params": [x for x in model.parameters() if x.dim() > 1], "weight_decay": 0.1},
        {"params": [x for x in model.parameters() if x.dim() == 1], "weight_decay": 0.0},
    ]

    def compute_loss() -> Tensor:
        text = torch.randint(vocabulary, (batch, length + 1), device=setup.device)
        ids, targets = text[:, :-1].contiguous(), text[:, 1:].contiguous()
        with setup.autocast():
            _, loss = model(ids, targets)
        return loss

    return training(
        model, setup.optimizer(torch.optim.AdamW, groups, lr=6e-4, betas=(0.9, 0.95)), compute_loss
    )
