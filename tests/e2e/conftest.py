"""Fixtures for the tests that drive the built program."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from serving import Server

ROOT = Path(__file__).resolve().parents[2]
TIME_LIMIT = 600  # seconds; only there to end a hang


def pytest_addoption(parser):
    parser.addoption("--rorqual", default=ROOT / "build/rorqual", help="the program to test")
    parser.addoption("--device", default="cpu", help="comma-separated devices, such as cpu,cuda")


def pytest_generate_tests(metafunc):
    """A test that takes `device` runs once for each of --device."""
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", metafunc.config.getoption("device").split(","))


class Program:
    """Runs `rorqual`. Arguments may be numbers or paths; `options` go to subprocess.run."""

    def __init__(self, path):
        self.path = path

    def run(self, *arguments, **options):
        """The finished process, whatever its status, with its output as text."""
        defaults = {"capture_output": True, "text": True, "timeout": TIME_LIMIT}
        if "input" not in options:
            defaults["stdin"] = subprocess.DEVNULL
        return subprocess.run([self.path, *map(str, arguments)], **defaults | options)

    def __call__(self, *arguments, **options):
        """Standard output of a run that must succeed."""
        done = self.run(*arguments, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, **options))

    def refusal(self, *arguments, status=1, **options):
        """Standard error of a run that must end with `status`, and not by a sanitizer's hand."""
        done = self.run(*arguments, **options)
        assert done.returncode == status, done.stderr
        assert "Sanitizer" not in done.stderr and "runtime error" not in done.stderr, done.stderr
        return done.stderr


@pytest.fixture(scope="session")
def rorqual(request):
    path = Path(request.config.getoption("rorqual")).resolve()
    if not path.is_file():
        pytest.exit(f"{path} is not built; run make, or name the program with --rorqual", 1)
    return Program(path)


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def demo_model():
    return ROOT / "models/tiny-v4"


@pytest.fixture(scope="session")
def demo_dspark():
    return ROOT / "models/tiny-v4-dspark"


@pytest.fixture(scope="session")
def outside_fixture():
    """Finds a file kept outside the repository, under $RORQUAL_FIXTURES or ../shared/fixtures.

    Skips the test if it is absent.
    """
    folder = Path(os.environ.get("RORQUAL_FIXTURES", ROOT.parent / "shared/fixtures"))

    def find(name):
        if not (folder / name).exists():
            pytest.skip(f"{folder / name} is absent")
        return (folder / name).resolve()

    return find


@pytest.fixture(scope="session")
def server(rorqual):
    """One `rorqual serve` on the demo model, for the tests that need none of their own."""
    with Server(rorqual) as running:
        yield running
