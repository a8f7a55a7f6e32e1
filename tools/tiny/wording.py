"""Random words, phrases and prose, and templates filled with them."""

import random
import re
import string
import zlib
from collections.abc import Callable
from typing import Any

from tiny.corpus import Corpus

CITIES = [
    "Paris",
    "London",
    "Tokyo",
    "Berlin",
    "Rome",
    "Madrid",
    "Beijing",
    "Shanghai",
    "Hangzhou",
    "New York",
    "San Francisco",
    "Boston",
    "Chicago",
    "Seattle",
    "Toronto",
    "Sydney",
    "Oslo",
    "Lisbon",
    "Vienna",
    "Dublin",
    "Cairo",
    "Nairobi",
    "Lima",
    "Seoul",
    "Mumbai",
    "Amsterdam",
    "Prague",
    "Los Angeles",
    "São Paulo",
    "Zürich",
    "Kraków",
    "北京",
    "東京",
]
TOPICS = [
    "cat",
    "dog",
    "fox",
    "dragon",
    "robot",
    "rabbit",
    "bear",
    "mouse",
    "owl",
    "frog",
    "turtle",
    "horse",
    "duck",
    "whale",
    "bird",
    "lion",
    "pirate",
    "wizard",
    "princess",
    "farmer",
    "baker",
    "sailor",
    "train",
    "boat",
    "kite",
    "star",
    "cloud",
    "tree",
]
HELLOS = {
    "Chinese": "你好！",
    "Japanese": "こんにちは！",
    "French": "Bonjour !",
    "Spanish": "¡Hola!",
    "German": "Grüß dich!",
    "Russian": "Привет!",
    "Greek": "Γεια σου!",
    "emoji": "👋🙂",
}


CHOICE = re.compile(r"\{([^{}]*)\}")


def reserved(key: object) -> bool:
    """One value in ten (sums, nouns, places, keys) is kept out of training, for testing."""
    return zlib.crc32(repr(key).encode()) % 10 == 0


class Wording:
    """With `fresh`, only from values and prose kept out of training."""

    def __init__(self, corpus: Corpus, seed: int, fresh: bool = False) -> None:
        self.rng, self.fresh, self.definitions = random.Random(seed), fresh, corpus["definitions"]
        self.paragraphs = corpus["heldout" if fresh else "novels"]
        self.prose_words = " ".join(self.paragraphs).split()
        self.questions = re.findall(r"[A-Z][\w ,']{8,90}\?", " ".join(self.paragraphs))
        self.words, self.nouns, self.places = (
            [w for w in corpus[kind] if reserved(w) == fresh and w not in CITIES + TOPICS]
            for kind in ("words", "nouns", "places")
        )

    def chance(self, p: float) -> bool:
        return self.rng.random() < p

    def fill(self, template: str, **values: object) -> str:
        """Picks one side of each {a|b} and substitutes each $name."""
        text = re.sub(CHOICE, lambda m: self.rng.choice(m[1].split("|")), template)
        return string.Template(text).substitute(values)

    def ask(self, *templates: str, **values: object) -> str:
        """One of the templates, sometimes typed carelessly."""
        template = self.rng.choice(templates)
        if self.chance(0.2):
            template = template.lower()
        if self.chance(0.2):
            template = template.rstrip("?.!")
        return self.fill(template, **values)

    def draw(self, make: Callable[[], Any]) -> Any:
        while reserved(value := make()) != self.fresh:
            pass
        return value

    def prose(self, size: int) -> str:
        at, parts = self.rng.randrange(len(self.paragraphs)), list[str]()
        while sum(map(len, parts)) < size:
            parts.append(self.paragraphs[(at + len(parts)) % len(self.paragraphs)])
        return "\n\n".join(parts)[:size].rsplit(" ", 1)[0]

    def dictionary(self, size: int) -> str:
        return "\n".join(self.rng.choices(self.definitions, k=size // 70 + 1))[:size]

    def filler(self, size: int) -> str:
        kind = 0 if self.fresh else self.rng.random()
        if kind < 0.6:
            return self.prose(size)
        if kind < 0.8:
            return self.dictionary(size)
        lines = [
            "The grass is green.",
            "The sky is blue.",
            "The sun is yellow.",
            "Here we go.",
            "There and back again.",
        ]
        if kind < 0.9:
            lines = [
                self.fill(
                    "{Line|Item|Room|Page} $n is {empty|ready|closed|about $w}.",
                    n=self.rng.randrange(3000),
                    w=self.rng.choice(self.nouns),
                )
                for _ in range(size // 30 + 1)
            ]
        return " ".join(lines[i % len(lines)] for i in range(size // 30 + 1))

    def phrase(self, longest: int = 10) -> str:
        count, kind = self.rng.randint(1, longest), self.rng.random()
        if kind < 0.5:
            at = self.rng.randrange(len(self.prose_words) - count)
            return " ".join(self.prose_words[at : at + count]).replace('"', "").strip(",;") or "so"
        words = self.rng.choices(self.words, k=min(count, 6))
        if kind > 0.75:
            for i in range(len(words)):
                code = "".join(self.rng.choices(string.ascii_letters + string.digits, k=4))
                words[i] = self.rng.choice(
                    [
                        words[i],
                        words[i].title(),
                        str(self.rng.randrange(10000)),
                        code,
                        self.rng.choice(CITIES + TOPICS + ["hello", "world", "test", "Hello,"]),
                        self.rng.choice(list(HELLOS.values()) + [words[i] + "!", words[i].upper()]),
                    ]
                )
        return " ".join(words)

    def city(self) -> str:
        kind = 0 if self.fresh else self.rng.random()
        if kind < 0.4:
            return self.rng.choice(self.places)
        return self.rng.choice(CITIES) if kind < 0.6 else self.rng.choice(self.words).title()
