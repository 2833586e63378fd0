"""Fine-tunes a pretrained model twice, without add2 and with it, and compares time and weights.

The task is to tell which page of Python's reference a paragraph comes from, so only the model has
to be downloaded. It needs transformers.
"""

import argparse
import os
import time
from pydoc_data.topics import topics

import torch
import transformers
from torch import Tensor

import add2

BATCH, LENGTH = 32, 64


def load_data(model_name: str, device: str) -> dict[str, Tensor]:
    pairs = [
        (paragraph, page)
        for page, text in enumerate(topics.values())
        for paragraph in text.split("\n\n")
        if len(paragraph) > 100
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    # Every batch gets the same length, since replay needs shapes that repeat.
    options = {"padding": "max_length", "truncation": True, "max_length": LENGTH}
    data = {**tokenizer([x for x, _ in pairs], **options), "labels": [y for _, y in pairs]}
    return {name: torch.tensor(values, device=device) for name, values in data.items()}


def fine_tune(model_name: str, steps: int, device: str, uses_add2: bool) -> list[Tensor]:
    data = load_data(model_name, device)
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        model_name, num_labels=len(topics), dtype=torch.float32
    )
    model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    if uses_add2:  # These three lines are the whole change.
        add2.enable()
        model = add2.fuse(model, replay=True)
        optimizer = add2.fuse(optimizer)

    start = time.perf_counter()
    for _ in range(steps):
        rows = torch.randint(len(data["labels"]), (BATCH,), device=device)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(**{name: x[rows] for name, x in data.items()}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    name, last_loss = "add2" if uses_add2 else "eager", loss.item()
    print(
        f"{name}: {steps} steps in {time.perf_counter() - start:.1f} s, last loss {last_loss:.6f}"
    )
    return list(model.state_dict().values())


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=1000 if device == "cuda" else 10)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()

    # Without these two lines, two eager runs would already differ: attention's gradient is summed
    # with atomic additions.
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)

    expected, actual = (fine_tune(options.model, options.steps, device, x) for x in (False, True))
    if not all(map(torch.equal, actual, expected)):
        raise SystemExit("The weights differ.")
    print("The weights are equal.")


if __name__ == "__main__":
    main()
