"""The engine's folders depend one way, in the order of docs/architecture.md."""

import re

import pytest

from support import ROOT

LAYERS = ["memory", "ir", "schedule", "verify", "exec", "defer", "aten", "capture", "enable"]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_folder_includes_no_later_one(layer):
    texts = [path.read_text() for path in (ROOT / "kernel" / layer).iterdir()]
    included = {name for text in texts for name in re.findall(r'#include "\.\./(\w+)/', text)}
    assert texts and included.isdisjoint(LAYERS[LAYERS.index(layer) :])
