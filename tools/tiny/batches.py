"""Packs generated documents into rows of tokens."""

import argparse
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from tiny.chats import Generator
from tiny.corpus import read_corpus

KINDS = [
    "none",
    "prompt",
    "prose",
    "greet",
    "decline",
    "story",
    "repeat",
    "add",
    "call",
    "call_two",
    "result",
    "result_two",
    "pass_key",
]
LOSS_WEIGHTS = {
    "none": 0.0,
    "prompt": 0.05,
    "story": 0.5,
    "result": 2.0,
    "result_two": 2.0,
    "pass_key": 3.0,
}  # the others have 1


Ids = NDArray[np.int64]


def encoded_document(generator: Generator, tokenizer: Tokenizer, length: int) -> Ids:
    """[2, size] of token id and index into KINDS. Prose is cut to `length`; a chat must fit."""
    while True:
        ids: list[int] = []
        kinds: list[int] = []
        pieces = generator.document()
        for text, kind in pieces:
            piece = tokenizer.encode(text).ids
            # Filler is not learnt from: the novels would be seen too often.
            filler = kind == "prompt" and len(pieces) == 2 and pieces[1][1] == "pass_key"
            ids += piece
            kinds += [KINDS.index("none" if filler else kind)] * len(piece)
        if len(ids) <= length or pieces[0][1] == "prose":
            return np.array([ids[:length], kinds[:length]])


Placing = Callable[[int, int], int]  # from the first free position and a size, to a start


def place_for_v4(at: int, size: int) -> int:
    """On a multiple of 128, or of 4 if it ends within the same 128 tokens."""
    at += -at % 4
    return at if at % 128 + size < 128 else at + -at % 128


def packed_rows(
    generator: Generator, tokenizer: Tokenizer, length: int, place: Placing
) -> Iterator[Ids]:
    """Rows [3, length] of token id, index into KINDS, and the start of the token's document.

    `place` starts a document where its compressed rows are what they would be if it stood alone.
    """
    waiting: list[Ids] = []
    while True:
        row, at = np.zeros((3, length), np.int64), 0
        while len(waiting) < 64:
            waiting.append(encoded_document(generator, tokenizer, length))
        left = []
        for document in waiting:
            size = document.shape[1]
            start = place(at, size)
            if start + size > length:
                left.append(document)
                continue
            row[:2, start : start + size], row[2, start:] = document, start
            row[1, start] = 0  # nothing predicts a document's first token
            at = start + size
        waiting = left
        yield row


class Batches(IterableDataset):
    def __init__(
        self, args: argparse.Namespace, generator: type[Generator], place: Placing
    ) -> None:
        self.args, self.generator, self.place = args, generator, place

    def __iter__(self) -> Iterator[Ids]:
        args, seed = self.args, 1000 * (self.args.seed + 1) + get_worker_info().id
        generator = self.generator(read_corpus(args.data), seed)
        tokenizer = Tokenizer.from_file(str(args.data / "tokenizer.json"))
        rows = packed_rows(generator, tokenizer, args.length, self.place)
        while True:
            yield np.stack([next(rows) for _ in range(args.rows)], 1)


def batches(
    args: argparse.Namespace, generator: type[Generator], place: Placing
) -> Iterator[Tensor]:
    """An endless supply of [3, rows, length], made by `args.workers` processes."""
    return iter(
        DataLoader(Batches(args, generator, place), batch_size=None, num_workers=args.workers)
    )
