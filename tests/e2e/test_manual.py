"""The man page and the completions, which the program prints from its tables of options."""

import os
import re
import shutil
import subprocess

import pytest

COMPLETE = """
source <(rorqual completion bash)
compopt() { echo FILES; }
COMP_LINE=$1 COMP_POINT=${#1} COMP_WORDS=(rorqual) COMP_WORDBREAKS=' =:'
_rorqual
printf '%s\\n' "${COMPREPLY[@]}"
"""

# Types the line and a tab into an interactive zsh, and prints what the line has become.
COMPLETE_IN_ZSH = """
zmodload zsh/zpty
zpty shell zsh -f
zpty -w shell "fpath+=(${(q)1}); autoload compinit; compinit -u -D"
zpty -w shell 'show() { print -r "<<$BUFFER>>"; BUFFER= }; zle -N show; bindkey ^T show'
zpty -w shell 'print RE""ADY'
zpty -r shell out '*READY*'
for line in ${@:2}; do
    zpty -wn shell $line$'\\t\\x14'
    zpty -r shell out '*<<rorqual*>>*'
    print -r ${${out##*<<}%%>>*}
done
"""


@pytest.fixture(scope="module")
def options(rorqual):
    """Those of each command, as its help lists them."""
    commands = re.findall(r"^  (\w+) ", rorqual("--help"), re.MULTILINE)
    assert {"run", "list", "completion"} < set(commands)
    pattern = re.compile(r"^  (?:(-\w), |    )(--[\w-]+)", re.MULTILINE)
    return {c: {*sum(pattern.findall(rorqual(c, "--help")), ())} - {"", "-h"} for c in commands}


@pytest.fixture(scope="module")
def env(rorqual, tmp_path_factory):
    """With the program on the path, and one model pulled."""
    cache = tmp_path_factory.mktemp("cache")
    (cache / "models--own--repo/snapshots/1").mkdir(parents=True)
    (cache / "models--own--repo/.rorqual").mkdir()
    (cache / "models--own--repo/.rorqual/official@main").write_text("snapshots/1")
    path = f"{rorqual.path.parent}:{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "HF_HUB_CACHE": str(cache)}
    if rorqual.run("list", env=env).returncode:
        pytest.skip("built without libcurl")
    return env


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_the_man_page_has_every_option_under_its_command(rorqual, options):
    sections = rorqual("manual").replace("\\-", "-").split("\n.SS rorqual ")[1:]
    found = {s.split()[0]: {"--help", *re.findall(r"\\fB(-[\w-]+)\\fR", s)} for s in sections}
    assert found == options


@pytest.mark.skipif(not shutil.which("groff"), reason="groff is not installed")
def test_the_man_page_is_set_without_warnings(rorqual):
    page = output("groff", "-man", "-ww", "-Tutf8", "-P-cbou", input=rorqual("manual"))
    assert "-m, --model MODEL" in page


def test_bash_completes_every_option_and_values(options, env):
    def complete(line):
        return set(output("bash", "-c", COMPLETE, "bash", line, env=env).split())

    assert complete("rorqual ") == complete("rorqual help ") == set(options)
    for command in options:
        assert complete(f"rorqual {command} -") == options[command]
    assert complete("rorqual run --device c") == {"cpu", "cuda"}
    assert complete("rorqual run --placement=f") == {"fixed", "FILES"}
    assert complete("rorqual run --temp ") == set()
    assert (
        complete("rorqual chat ") == complete("rorqual run -m o") == {"own/repo:official", "FILES"}
    )
    assert complete("rorqual rm own/repo:o") == {"official"}


@pytest.mark.skipif(not shutil.which("zsh"), reason="zsh is not installed")
def test_zsh_completes_commands_options_and_values(rorqual, options, env, tmp_path):
    (tmp_path / "_rorqual").write_text(rorqual("completion", "zsh"))
    (tmp_path / "notes.txt").touch()
    lines = {
        "rorqual tok": "rorqual tokenize",
        "rorqual run --device cu": "rorqual run --device cuda",
        "rorqual run -f no": "rorqual run -f notes.txt",
        "rorqual chat own": "rorqual chat own/repo:official",
        "rorqual rm ": "rorqual rm own/repo:official",
    } | {f"rorqual {command} --hel": f"rorqual {command} --help" for command in options}
    typed = output("zsh", "-fc", COMPLETE_IN_ZSH, "zsh", tmp_path, *lines, env=env, cwd=tmp_path)
    assert [line.strip() for line in typed.splitlines()] == list(lines.values())
