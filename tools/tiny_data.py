#!/usr/bin/env python3
"""Training data for a demo model: prose from two Debian packages, a tokenizer, and chats.

apt-get download r-cran-janeaustenr dict-wn
for deb in *.deb; do dpkg -x "$deb" root; done
tiny_data.py root data    # writes corpus.json.gz, tokenizer.json and the two sample texts
"""

import argparse
import gzip
import json
from pathlib import Path

from tiny import chats as v4_chats
from tiny import tokenizer as v4_tokenizer
from tiny.corpus import build_corpus
from tiny41 import chats as v41_chats
from tiny41 import tokenizer as v41_tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", type=Path, help="where the two packages were unpacked")
    parser.add_argument("out", type=Path)
    parser.add_argument("--v41", action="store_true", help="for tiny-v41, not tiny-v4")
    args = parser.parse_args()
    train_tokenizer = v41_tokenizer.train_tokenizer if args.v41 else v4_tokenizer.train_tokenizer
    chat_maker = v41_chats.Generator if args.v41 else v4_chats.Generator
    corpus = build_corpus(args.root)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "corpus.json.gz").write_bytes(gzip.compress(json.dumps(corpus).encode(), mtime=0))
    (args.out / "tokenizer.json").write_text(
        json.dumps(train_tokenizer(corpus), ensure_ascii=False)
    )
    heldout = "\n\n".join(corpus["heldout"])[:50_000]
    (args.out / "heldout.txt").write_text(heldout.rsplit("\n\n", 1)[0] + "\n")

    generator, samples = chat_maker(corpus, seed=2), list[str]()
    while sum(map(len, samples)) < 95_000:
        thinking = generator.chance(0.4)
        chats = [generator.chat(generator.small_talk(5), thinking) for _ in range(2)]
        chats.append(generator.chat(generator.tool_use() + generator.tool_use(), thinking))
        samples += [generator.prose(3000)] + ["".join(t for t, _ in c.pieces()) for c in chats]
    (args.out / "calibration.txt").write_text("\n\n".join(samples) + "\n")


if __name__ == "__main__":
    main()
