"""Makes a checkpoint whose logits show the last layer's attention and little else.

Random layers magnify rounding: a flipped FP4 code changes a selection, and that the next layer's
codes. After a few layers this hides which rows the last indexer was allowed to choose from.
"""

import json
import re
from pathlib import Path

import numpy as np

HALVINGS = 8


def mute_all_but_last_attention(folder: Path) -> None:
    """In place, by lowering the E8M0 scales of the other sublayers' last matrices."""
    config = json.loads((folder / "config.json").read_text())
    heard = f"layers.{config['text_config']['num_hidden_layers'] - 1}.attn."
    for shard in folder.glob("*.safetensors"):
        data = np.memmap(shard, np.uint8, "r+")
        start = 8 + int(data[:8].view("<u8")[0])
        for name, entry in json.loads(data[8:start].tobytes()).items():
            if re.search(r"\.(wo_b|w2)\.scale$", name) and not name.startswith(heard):
                first, end = entry["data_offsets"]
                data[start + first : start + end] -= HALVINGS
        data.flush()
