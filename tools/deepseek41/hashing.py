"""Engram's constants. No checkpoint holds them: they follow from the tokenizer and the settings."""

import math
import re
from collections.abc import Iterator
from itertools import count, islice

import numpy as np
from tokenizers import Tokenizer, normalizers

from deepseek41.config import Config

# Rust's char::is_whitespace. Python's str.strip would also take U+001C to U+001F.
WHITE_SPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)
FOLDS = (
    normalizers.NFKC(),
    normalizers.NFD(),
    normalizers.StripAccents(),
    normalizers.Lowercase(),
)


def token_key(text: str, spelling: str) -> str:
    """What tokens of one class have in common. `spelling` is the token as tokenizer.json has it."""
    if "\ufffd" in text:  # not whole characters
        return spelling
    key = text
    for fold in FOLDS:
        key = fold.normalize_str(key)
    key = re.sub(r"[ \t\r\n]+", " ", key)
    if key != " ":
        key = key.strip(WHITE_SPACE)
    return key.replace("\ue000", " ") or text


def token_classes(tokenizer: Tokenizer) -> list[int]:
    """Each token's class. Classes are numbered in the order of their first tokens."""
    numbers: dict[str, int] = {}
    keys = (
        token_key(tokenizer.decode([i], skip_special_tokens=False), tokenizer.id_to_token(i))
        for i in range(tokenizer.get_vocab_size())
    )
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def primes_from(first: int) -> Iterator[int]:
    return (n for n in count(max(first, 2)) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def bucket_counts(cfg: Config, layer: int) -> list[int]:
    """The size of each column's part of the layer's table. No two are equal, even across layers."""
    first = cfg.engram_layer_ids.index(layer) * cfg.engram_columns
    return list(islice(primes_from(cfg.engram_vocab_size), first, first + cfg.engram_columns))


def multipliers(cfg: Config, layer: int) -> list[int]:
    """For the token itself, the one before, and so on. Odd; a product with a class is < 2^63."""
    bound = (2**63 - 1) // cfg.engram_compressed_vocab_size // 2
    draws = np.random.default_rng(10007 * layer).integers(0, bound, cfg.engram_max_ngram_size)
    return [2 * int(draw) + 1 for draw in draws]
