"""Trains the demo model's tokenizer."""

import json
import re
from typing import Any

from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from tiny.chat_format import BOS, EOS, MARKERS, PAD
from tiny.chats import Generator
from tiny.corpus import Corpus

VOCAB_SIZE = 1536
SPLITS = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]


def sample_texts(generator: Generator) -> list[str]:
    return [text for _ in range(2500) for text, _ in generator.document()]


def train_pieces(texts: list[str], markers: list[str], size: int) -> dict[str, Any]:
    """Byte-level BPE of `size` tokens, the first 3 special. Digits stay single, so that sums can be
    learnt."""
    cut = re.compile("|".join(map(re.escape, [BOS, EOS, *markers])) + r"|\d")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS]
        + [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.train_from_iterator(
        (part for text in texts for part in cut.split(text)),
        trainers.BpeTrainer(
            vocab_size=size,
            show_progress=False,
            special_tokens=[BOS, EOS, PAD],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        ),
    )
    spec = json.loads(tokenizer.to_str())
    spec["model"]["merges"] = [" ".join(pair) for pair in spec["model"]["merges"]]
    return spec


def with_markers(spec: dict[str, Any], markers: list[str]) -> dict[str, Any]:
    """Laid out like the official tokenizer.json, where they come last."""
    spec["added_tokens"] += [
        {
            "id": len(spec["model"]["vocab"]) + i,
            "content": marker,
            "single_word": False,
            "lstrip": False,
            "rstrip": False,
            "normalized": True,
            "special": False,
        }
        for i, marker in enumerate(markers)
    ]
    byte_level = {"type": "ByteLevel", "add_prefix_space": True, "use_regex": True}
    return spec | {
        "normalizer": {"type": "Sequence", "normalizers": []},
        "post_processor": byte_level | {"trim_offsets": False},
        "decoder": byte_level | {"trim_offsets": True},
    }


def train_tokenizer(corpus: Corpus) -> dict[str, Any]:
    texts = sample_texts(Generator(corpus, seed=1)) + corpus["novels"][::2]
    texts += ["你好，北京 é — 你好"] * 400
    spec = train_pieces(texts, MARKERS, VOCAB_SIZE - len(MARKERS) - 2)
    model = spec["model"]
    model["merges"] += ["0 0", "00 0"]
    model["vocab"] |= {"00": len(model["vocab"]), "000": len(model["vocab"]) + 1}
    return with_markers(spec, MARKERS)
