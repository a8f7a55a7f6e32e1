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


def train_tokenizer(corpus: Corpus) -> dict[str, Any]:
    """Byte-level BPE laid out like the official tokenizer.json: 3 specials, pieces, markers."""
    generator = Generator(corpus, seed=1)
    texts = [text for _ in range(2500) for text, _ in generator.document()] + corpus["novels"][::2]
    texts += ["你好，北京 é — 你好"] * 400
    # Digits stay single, which makes sums learnable; only 00 and 000 are merged, below.
    cut = re.compile("|".join(map(re.escape, [BOS, EOS] + MARKERS)) + r"|\d")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS]
        + [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.train_from_iterator(
        (part for text in texts for part in cut.split(text)),
        trainers.BpeTrainer(
            vocab_size=VOCAB_SIZE - len(MARKERS) - 2,
            show_progress=False,
            special_tokens=[BOS, EOS, PAD],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        ),
    )
    spec = json.loads(tokenizer.to_str())
    model = spec["model"]
    model["merges"] = [" ".join(pair) for pair in model["merges"]] + ["0 0", "00 0"]
    model["vocab"] |= {"00": len(model["vocab"]), "000": len(model["vocab"]) + 1}
    spec["added_tokens"] += [
        {
            "id": len(model["vocab"]) + i,
            "content": marker,
            "single_word": False,
            "lstrip": False,
            "rstrip": False,
            "normalized": True,
            "special": False,
        }
        for i, marker in enumerate(MARKERS)
    ]
    byte_level = {"type": "ByteLevel", "add_prefix_space": True, "use_regex": True}
    return spec | {
        "normalizer": {"type": "Sequence", "normalizers": []},
        "post_processor": byte_level | {"trim_offsets": False},
        "decoder": byte_level | {"trim_offsets": True},
    }
