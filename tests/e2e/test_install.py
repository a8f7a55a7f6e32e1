"""An installed copy: the program finds its demo model, and C programs build against the library."""

import os
import re
import shlex
import subprocess

import pytest

from rank_processes import local_hosts, require_gloo

pytestmark = pytest.mark.slow  # and a sanitized library links only into a sanitized program

GREETING = "Hello! I am tiny-v4, a tiny demo model. How can I help?"


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(rorqual, tmp_path_factory):
    """Installed in one place and then moved, as a tarball is."""
    folder = tmp_path_factory.mktemp("install")
    output("cmake", "--install", rorqual.path.parent, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved here")


@pytest.fixture(scope="module")
def library_folder(prefix):
    return next(prefix.rglob("librorqual.a")).parent


def test_the_program_finds_the_demo_model_from_any_folder(prefix, tmp_path):
    (tmp_path / "link").symlink_to(prefix / "bin/rorqual")
    arguments = ["run", "-p", "Hello!", "--temp", "0", "--no-think"]
    assert output(tmp_path / "link", *arguments, cwd=tmp_path) == GREETING + "\n"


def test_ranks_find_their_module(rorqual, prefix):
    require_gloo(rorqual)
    arguments = ["run", "-p", "Hello!", "--temp", "0", "--no-think", "--device", "cpu", "-c", "99"]
    assert output(prefix / "bin/rorqual", *arguments, *local_hosts(2)) == GREETING + "\n"


def test_the_man_page_and_the_completions_are_where_they_are_looked_for(rorqual, prefix):
    for path, command in [
        ("man/man1/rorqual.1", "manual"),
        ("bash-completion/completions/rorqual", "completion bash"),
        ("zsh/site-functions/_rorqual", "completion zsh"),
    ]:
        assert (prefix / "share" / path).read_text() == rorqual(*command.split())


def test_the_shared_library_exports_the_header_and_no_more(prefix, library_folder):
    header = (prefix / "include/rorqual.h").read_text()
    declared = set(re.findall(r"^RQ_API [^(]*?(\w+)\(", header, re.MULTILINE))
    listing = output("nm", "-D", "--defined-only", "-j", library_folder / "librorqual.so")
    assert declared and set(listing.split()) == declared


@pytest.mark.parametrize("linking", ["shared", "static"])
def test_the_examples_build_through_pkg_config(root, prefix, library_folder, tmp_path, linking):
    static = linking == "static"
    searched = [str(library_folder / "pkgconfig"), os.environ.get("PKG_CONFIG_PATH", "")]
    environment = os.environ | {"PKG_CONFIG_PATH": ":".join(searched)}
    query = ["pkg-config", "--cflags", "--libs", "rorqual"] + ["--static"] * static
    flags = shlex.split(output(*query, env=environment))
    if static:
        flags[flags.index("-lrorqual")] = "-l:librorqual.a"
    else:
        flags.append(f"-Wl,-rpath,{library_folder}")
    for source in (root / "examples").glob("*.c"):
        program = tmp_path / source.stem
        output("cc", "-std=c17", "-Wall", "-Wextra", "-Werror", source, "-o", program, *flags)
        assert ("librorqual.so" in output("readelf", "--dynamic", program)) != static
    model = prefix / "share/rorqual/models/tiny-v4"
    assert GREETING in output(tmp_path / "ask", model, "Hello!")


def test_a_tilde_that_the_shell_left_is_the_home_folder(root):
    plan = output("make", "-n", "install", "PREFIX=~/my apps", "HOME=/home/me", cwd=root)
    assert '--prefix "/home/me/my apps"' in plan
