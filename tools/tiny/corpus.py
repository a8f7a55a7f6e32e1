"""Prose and word lists, from two Debian packages."""

import gzip
import json
import re
import struct
import zlib
from pathlib import Path

Corpus = dict[str, list[str]]

UNWANTED = re.compile(
    r"offensive|obscen|vulgar|slur|derogat|disparag|slang|sex|genit|penis|vagin|erotic|porn|"
    r"prostitut|whore|\brap(e|ist)|fuck|shit|bitch|bastard|nigg|negro|\brac(e|es|ial|ist|ism)\b|"
    r"nazi|terror|murder|suicid|tortur|\bkill|slave|\bgod|christ|jesus|\bjew|islam|muslim|"
    r"hindu|buddh|relig|church|bibl|testament|\bdrug",
    re.IGNORECASE,
)


def read_novels(path: Path) -> list[list[str]]:
    """Paragraphs of each novel in an R lazy-load file (zlib members of XDR string vectors)."""
    data, novels = path.read_bytes(), []
    while data:
        inflater = zlib.decompressobj()
        blob, data = inflater.decompress(data[4:]), inflater.unused_data
        at = 14
        if struct.unpack_from(">i", blob, 2)[0] == 3:  # version 3 names its text encoding
            at += 4 + struct.unpack_from(">i", blob, at)[0]
        count, lines = struct.unpack_from(">i", blob, at + 4)[0], []
        at += 8
        for _ in range(count):
            size = max(struct.unpack_from(">i", blob, at + 4)[0], 0)
            lines.append(blob[at + 8 : at + 8 + size].decode("utf-8", "ignore").strip())
            at += 8 + size
        paragraphs = "\n".join(lines).replace("_", "").split("\n\n")
        novels.append([" ".join(p.split()) for p in paragraphs if p.strip()])
    return novels


def read_wordnet(path: Path) -> Corpus:
    """Definitions with their example sentences, and lists of words, nouns and place names."""
    found: dict[str, list[str]] = {"definitions": [], "words": [], "nouns": [], "places": []}
    seen = set()
    for entry in re.split(r"\n(?=\S)", gzip.decompress(path.read_bytes()).decode()):
        word, _, body = entry.partition("\n")
        if UNWANTED.search(entry) or not re.fullmatch(r"[A-Za-z][A-Za-z ]+", word):
            continue
        senses = re.split(r"(?:^| )(?:(?:n|v|adj|adv) )?\d+: ", " ".join(body.split()))[1:]
        if word.isalpha() and word.islower() and len(word) <= 10:
            found["words"].append(word)
            if body.lstrip().startswith("n ") and 3 <= len(word) <= 9:
                found["nouns"].append(word)
        elif word.istitle() and len(word) <= 14 and re.search(r"\b(city|town|capital)\b", body):
            found["places"].append(word)
        for sense in senses:
            sense = re.sub(r" ?\[(syn|ant):.*", "", sense).replace("{", "").replace("}", "")
            if sense not in seen and word.islower():
                seen.add(sense)
                found["definitions"].append(f"{word}: {sense}")
    return found


def build_corpus(root: Path) -> Corpus:
    novels = read_novels(root / "usr/lib/R/site-library/janeaustenr/data/Rdata.rdb")
    persuasion = next(novel for novel in novels if novel[0].lower() == "persuasion")
    heldout: list[str] = []
    while sum(map(len, heldout)) < 100_000:  # its last chapters are never trained on
        heldout.insert(0, persuasion.pop())
    corpus = read_wordnet(root / "usr/share/dictd/wn.dict.dz")
    return corpus | {"novels": [p for novel in novels for p in novel], "heldout": heldout}


def read_corpus(directory: Path) -> Corpus:
    return json.loads(gzip.decompress((directory / "corpus.json.gz").read_bytes()))
