#!/usr/bin/env python3
"""Training data for tiny-v4: prose from two Debian packages, a tokenizer, and generated chats.

apt-get download r-cran-janeaustenr dict-wn
for deb in *.deb; do dpkg -x "$deb" root; done
tiny_data.py root data    # writes corpus.json.gz, tokenizer.json and the two sample texts
"""

import argparse
import gzip
import json
from pathlib import Path

from tiny.chats import Generator
from tiny.corpus import build_corpus
from tiny.tokenizer import train_tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", type=Path, help="where the two packages were unpacked")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    corpus = build_corpus(args.root)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "corpus.json.gz").write_bytes(gzip.compress(json.dumps(corpus).encode(), mtime=0))
    (args.out / "tokenizer.json").write_text(
        json.dumps(train_tokenizer(corpus), ensure_ascii=False)
    )
    heldout = "\n\n".join(corpus["heldout"])[:50_000]
    (args.out / "heldout.txt").write_text(heldout.rsplit("\n\n", 1)[0] + "\n")

    generator, samples = Generator(corpus, seed=2), list[str]()
    while sum(map(len, samples)) < 95_000:
        thinking = generator.chance(0.4)
        chats = [generator.chat(generator.small_talk(5), thinking) for _ in range(2)]
        chats.append(generator.chat(generator.tool_use() + generator.tool_use(), thinking))
        samples += [generator.prose(3000)] + ["".join(t for t, _ in c.pieces()) for c in chats]
    (args.out / "calibration.txt").write_text("\n\n".join(samples) + "\n")


if __name__ == "__main__":
    main()
