"""Trains tiny-v41's tokenizer."""

from typing import Any

from tiny.corpus import Corpus
from tiny.tokenizer import sample_texts, train_pieces, with_markers
from tiny41.chats import MARKERS, Generator

VOCAB_SIZE = 768
# Whole characters that Engram's token classes fold: accents, width, marks, case.
FOLDED = ["é", "É", "Ｅ", "ü", "¡", "\u0301", "\xa0", "你", "好"]


def train_tokenizer(corpus: Corpus) -> dict[str, Any]:
    texts = sample_texts(Generator(corpus, seed=1)) + corpus["novels"][::12] + FOLDED * 5000
    spec = with_markers(train_pieces(texts, MARKERS, VOCAB_SIZE - len(MARKERS)), MARKERS)
    spec["added_tokens"][-1]["normalized"] = False  # the image's marker, as in the official file
    return spec
