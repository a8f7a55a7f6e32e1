"""Draws docs/decode.svg from the decode table of docs/performance.md. It needs matplotlib."""

from itertools import dropwhile, takewhile
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).resolve().parents[1] / "docs"


def decode_table() -> list[list[str]]:
    lines = (DOCS / "performance.md").read_text().splitlines()
    table = takewhile(bool, dropwhile(lambda line: not line.startswith("| Context |"), lines))
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table]


def tokens(label: str) -> int:
    return int(label[:-1]) << {"k": 10, "M": 20}[label[-1]]


def main() -> None:
    (_, *labels), _, *engines = decode_table()
    contexts = [tokens(label) for label in labels]
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "rorqual"})
    figure, axes = pyplot.subplots(figsize=(7, 3.5), layout="constrained")
    for name, *cells in engines:
        points = [(x, float(cell)) for x, cell in zip(contexts, cells, strict=True) if cell]
        axes.plot(*zip(*points, strict=True), marker="o", label=name)
    axes.set_xscale("log", base=2)
    axes.set_xticks(contexts, labels)
    axes.set(xlabel="Context, tokens", ylabel="Tokens a second", ylim=(0, None))
    axes.set_title("Flash in Q2 on one H200, random weights")
    axes.grid(alpha=0.3)
    axes.legend(loc="center right")
    figure.savefig(DOCS / "decode.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
