"""tiny-v41's settings, and its checkpoint."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from deepseek4.network import Network
from deepseek41.config import Config
from deepseek41.hashing import token_classes
from deepseek41.model import Model
from tiny.storage import stored_tensors, write_checkpoint

CONFIG = json.loads((Path(__file__).parents[2] / "models/tiny-v41/config.json").read_text())


def blank_model(data_dir: Path) -> Model:
    tokenizer = Tokenizer.from_file(str(data_dir / "tokenizer.json"))
    return Model(Config.parse(CONFIG), token_classes(tokenizer))


def export(model: Network, data_dir: Path, out: Path) -> None:
    """Engram has the last shard to itself, as in the official checkpoint."""
    shards: list[dict[str, Tensor]] = [{}, {}]
    for name, w in model.state_dict().items():
        shards[".engram." in name] |= stored_tensors(name, w, model.cfg.fp8_tile)
        if name.endswith("gate.bias"):  # noise for images, so that using it for text would show
            shards[0][f"{name}_vl"] = 0.5 * torch.randn(w.shape)
    write_checkpoint(shards, CONFIG, data_dir, out)
