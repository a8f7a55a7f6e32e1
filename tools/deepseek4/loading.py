"""Reads a checkpoint folder or a GGUF file into a Model. Files are mapped, not copied."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from deepseek4 import gguf_names
from deepseek4.config import Config
from deepseek4.model import Model
from deepseek4.packed import Packed, from_gguf, plain, scaled
from deepseek4.pieces import Matrix


class Checkpoint:
    """A folder in the official Hugging Face layout."""

    def __init__(self, folder: Path) -> None:
        index = folder / "model.safetensors.index.json"
        homes = json.loads(index.read_text())["weight_map"] if index.exists() else None
        self.stored: dict[str, Tensor] = {}
        for shard in sorted(folder.glob("*.safetensors")):
            if homes is None or shard.name in homes.values():
                for name, value in load_file(shard).items():
                    if homes is None or homes.get(name) == shard.name:
                        self.stored[name] = value
        raw = json.loads((folder / "config.json").read_text())
        raw |= raw.pop("text_config", {})
        self.settings: dict[str, Any] = raw | self.drafter_settings(raw)

    def drafter_settings(self, raw: dict[str, Any]) -> dict[str, int]:
        """What the tensors say of the drafter: config.json counts one block regardless."""
        if raw.get("dspark_block_size") and "mtp.0.main_proj.weight" in self.stored:
            stages = {name.split(".")[1] for name in self.stored if name.startswith("mtp.")}
            return {"num_nextn_predict_layers": len(stages)}
        has_mtp = "mtp.0.e_proj.weight" in self.stored
        return {"dspark_block_size": 0, "num_nextn_predict_layers": int(has_mtp)}

    def tensor(self, name: str) -> Packed | Tensor:
        """A table of integers is a Tensor, and everything else is Packed."""
        value, scale = self.stored[name], self.stored.get(name.rpartition(".")[0] + ".scale")
        if scale is not None:
            return scaled(value, scale)
        return plain(value) if value.is_floating_point() else value


class GgufFile:
    """A GGUF file, whole or split, in any dialect of V4 or llama.cpp's of V4.1. No drafter."""

    def __init__(self, first: Path) -> None:
        readers = [gguf.GGUFReader(path, "c") for path in self.parts(first)]
        self.fields = readers[0].fields
        self.architecture = self.fields["general.architecture"].contents()
        self.stored = {t.name: self.mapped(t) for reader in readers for t in reader.tensors}
        embedding = next(t for r in readers for t in r.tensors if t.name == "token_embd.weight")
        self.settings = self.common_settings(vocab_size=int(embedding.shape[1]))

    @staticmethod
    def parts(first: Path) -> list[Path]:
        if not (split := re.fullmatch(r"(.+)-00001-of-(\d{5})\.gguf", first.name)):
            return [first]
        numbers = range(1, int(split[2]) + 1)
        return [first.with_name(f"{split[1]}-{n:05}-of-{split[2]}.gguf") for n in numbers]

    @staticmethod
    def mapped(tensor: gguf.ReaderTensor) -> Packed | Tensor:
        if tensor.tensor_type == gguf.GGMLQuantizationType.I32:
            return torch.from_numpy(tensor.data)
        return from_gguf(tensor)

    def setting(self, key: str) -> Any:
        return self.fields[f"{self.architecture}.{key}"].contents()

    def common_settings(self, vocab_size: int) -> dict[str, Any]:
        """Those that V4 and V4.1 both have, as config.json names them."""
        sqrt_softplus = self.setting("expert_gating_func") == gguf_names.SQRT_SOFTPLUS
        raw = {name: self.setting(key) for name, key in gguf_names.SETTINGS.items()}
        return raw | {
            "rope_scaling": {name: self.setting(k) for name, k in gguf_names.ROPE_SCALING.items()},
            "scoring_func": "sqrtsoftplus" if sqrt_softplus else "other",
            "swiglu_limit": self.setting("swiglu_clamp_exp")[0],
            "eos_token_id": self.fields["tokenizer.ggml.eos_token_id"].contents(),
            "num_nextn_predict_layers": 0,
            "vocab_size": vocab_size,
        }

    def tensor(self, name: str) -> Packed | Tensor:
        stored_name, expert = gguf_names.gguf_name(name)
        value = self.stored[stored_name]
        if expert is None:
            return value
        stack = value.parts[0].unflatten(0, (self.settings["n_routed_experts"], -1))
        return replace(value, parts=(stack[expert],))


def open_files(path: Path) -> Checkpoint | GgufFile:
    return Checkpoint(path) if path.is_dir() else GgufFile(path)


def fill(
    model: nn.Module,
    tensor: Callable[[str], Packed | Tensor],
    device: str,
    dtype: torch.dtype,
    packed: bool,
) -> None:
    """Gives weights to a model that was made on the meta device.

    With `packed`, matrices stay as stored and are expanded one at a time, at each use.
    """
    state = {}
    for name, blank in model.state_dict().items():
        value, owner = tensor(name), model.get_submodule(name.rpartition(".")[0])
        if not isinstance(value, Packed):
            state[name] = value.to(device, torch.long)
        elif packed and isinstance(owner, Matrix):
            owner.packed, owner.weight = value.to(device, dtype), None
        else:
            state[name] = value.to(device, dtype).expand().reshape(blank.shape)
    model.load_state_dict(state, assign=True)
    model.requires_grad_(False)


def build(files: Checkpoint | GgufFile, device: str, dtype: torch.dtype, packed: bool) -> Model:
    with torch.device("meta"):
        model = Model(Config.parse(files.settings))
    fill(model, files.tensor, device, dtype, packed)
    return model


def load(
    path: Path, device: str = "cpu", dtype: torch.dtype = torch.float32, packed: bool = False
) -> Model:
    return build(open_files(path), device, dtype, packed)
