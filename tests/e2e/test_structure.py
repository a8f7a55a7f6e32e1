"""The rules of docs/architecture.md that the source itself can show."""

import re
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SRC = ROOT / "src"
PORTS = ("base/linux/", "base/macos/")
EXPORTED = r"(?:rq|api|cli|hub|server)_\w+"
COMMENT_OR_LITERAL = re.compile(
    r"""/\*.*?\*/|//[^\n]*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.S
)

# Headers and names that Linux or glibc has and macOS lacks.
LINUX_HEADERS = re.compile(
    r"(linux|asm)/.*|sys/(auxv|epoll|eventfd|inotify|prctl|random|sendfile|signalfd|statfs|syscall"
    r"|sysinfo|timerfd|vfs)\.h|(byteswap|endian|error|malloc|numa|numaif|semaphore)\.h"
)
LINUX_NAMES = re.compile(
    r"\b(cpu_set_t|sched_[gs]etaffinity|pthread_\w+_np|pthread_(?:barrier|spin)\w+|syscall|madvise"
    r"|POLLRDHUP|SOCK_CLOEXEC|SOCK_NONBLOCK|O_TMPFILE|O_DIRECT|MAP_POPULATE|accept4|pipe2|ppoll"
    r"|fdatasync|posix_fadvise|posix_fallocate|st_[acm]tim|basename|memrchr|mempcpy|strchrnul"
    r"|reallocarray|scandirat|versionsort|strverscmp|qsort_r)\b"
)

# Modules that are one thing in several files, and so may use one another.
KNOTS = {
    # Schemas nest, so the compiler of each kind calls that of any value.
    "the schema compiler": r"text/grammar/(schema|arrays|objects|scalars|cases)",
    # A model owns its drafter, and a drafter may be read from a second model.
    "the loaded model": r"model/(model|contents|load/(revision|sampling)|drafter/drafter\w*)",
    # The decoders take tensors, and the table of types lists the decoders.
    "tensors": r"format/(tensor|blocks)",
}


class Source:
    def __init__(self, path):
        text = path.read_text()
        self.name = str(path.relative_to(SRC))
        self.folder = self.name.split("/")[0]
        self.module = self.name.rsplit(".", 1)[0]  # a header and the file of the same name
        self.is_c = path.suffix in (".c", ".h")
        self.includes = re.findall(r'^#include "(.*)"', text, re.M)
        self.system_includes = re.findall(r"^#include <(.*)>", text, re.M)
        self.code = COMMENT_OR_LITERAL.sub(" ", text)

    def functions(self):
        """Those that it defines for other files."""
        pattern = rf"^(?!static)\w[\w *]*?[ *]({EXPORTED})\([^;{{]*\)\n\{{"
        return re.findall(pattern, self.code, re.M) if self.name.endswith(".c") else []

    def names(self):
        """The exported names that its code uses. TARGETED(name) stands for another name."""
        pattern = rf"(?<![.>\w])(?<!TARGETED\(){EXPORTED}"
        return set(re.findall(pattern, self.code)) if self.name.endswith(".c") else set()

    def types(self):
        """Those that it defines at its top level. A declaration ahead of one is no definition."""
        patterns = [
            r"^\} (\w+);",
            r"^(?:typedef )?(?:struct|union|enum) (\w+) \{",
            r"^typedef (?:struct|union|enum) \{[^\n]*\} (\w+);",
            r"^typedef [^;{(]*\(\*(\w+)\)",
            r"^typedef (?!struct|union|enum)[^;{(]*?(\w+)(?:\[[^;]*\])?;",
        ]
        return {name for pattern in patterns for name in re.findall(pattern, self.code, re.M)}


@pytest.fixture(scope="module")
def sources():
    paths = sorted(p for p in SRC.rglob("*") if p.suffix in (".c", ".h", ".cu", ".cuh"))
    return {source.name: source for source in map(Source, paths)}


@pytest.fixture(scope="module")
def uses(sources):
    """Pairs of a file and another that it includes, or whose function it calls."""
    homes = {name: source for source in sources.values() for name in source.functions()}
    assert homes["rq_forward"].name == "model/forward.c"
    pairs = []
    for source in sources.values():
        pairs += [(source, sources[name]) for name in source.includes if name in sources]
        pairs += [(source, homes[name]) for name in source.names() if name in homes]
    return pairs


def a_cycle(edges):
    graph = defaultdict(set)
    for user, used in edges:
        if user != used:
            graph[user].add(used)
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return " uses ".join(reversed(error.args[1]))
    return None


def knot_of(module):
    return next((knot for knot, members in KNOTS.items() if re.fullmatch(members, module)), module)


def test_each_folder_uses_only_those_below_it(uses):
    order = re.findall(r"^\| `src/(\w+)`", (ROOT / "docs/architecture.md").read_text(), re.M)
    assert sorted(order) == sorted(path.name for path in SRC.iterdir() if path.is_dir())
    upward = {(a.name, b.name) for a, b in uses if order.index(b.folder) < order.index(a.folder)}
    assert not upward


def test_headers_form_no_cycle(uses):
    assert a_cycle((a.name, b.name) for a, b in uses if not b.name.endswith(".c")) is None


def test_modules_form_no_cycle(uses):
    assert a_cycle((knot_of(a.module), knot_of(b.module)) for a, b in uses) is None


@pytest.mark.parametrize("knot", KNOTS)
def test_each_exception_is_still_needed(uses, knot):
    inside = [
        (a.module, b.module) for a, b in uses if knot_of(a.module) == knot_of(b.module) == knot
    ]
    assert a_cycle(inside)


def test_no_two_types_share_a_name(sources):
    homes = defaultdict(list)
    for source in sources.values():
        for name in source.types() if source.is_c else ():
            homes[name].append(source.name)
    assert homes["rq_job"] == ["engine/job.h"]
    assert not {name: files for name, files in homes.items() if len(files) > 1}


def test_only_the_ports_use_what_only_linux_has(sources):
    found = {
        source.name: [name for name in source.system_includes if LINUX_HEADERS.fullmatch(name)]
        + LINUX_NAMES.findall(source.code)
        for source in sources.values()
    }
    assert found["base/linux/os.c"]
    assert not {name: used for name, used in found.items() if used and not name.startswith(PORTS)}
