"""The manual's links and paths lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted(
    page
    for pattern in ("*.md", "docs/*.md", "models/**/*.md", "tests/**/README.md")
    for page in ROOT.glob(pattern)
)
FOLDERS = ("src", "include", "tests", "tools", "bench", "cmake", "packaging", "examples")
SOURCE_NAME = r"[\w/]+\.(?:c|h|cu|cuh)"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_paths_exist(page):
    text = page.read_text()
    for path in re.findall(rf"`((?:{'|'.join(FOLDERS)})/[\w./-]+)[` ]", text):
        assert (ROOT / path).exists(), path
    sources = [f"/{file}" for folder in FOLDERS for file in (ROOT / folder).rglob("*.[ch]*")]
    for name in re.findall(f"`({SOURCE_NAME})`", text):
        assert any(source.endswith(f"/{name}") for source in sources), name


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []
