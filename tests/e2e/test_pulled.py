"""Models by their address, `list`, `rm`, `info --json`, and what a first run is told."""

import fcntl
import re
import shutil

import pytest

import hub_fixture
import local_hub
from local_hub import COMMIT

any_hub = hub_fixture.hub
ON_CPU = ("--device", "cpu", "-t", 1, "-c", 256)
SMALL, SPLIT, DRAFTER = "m-Q2_K.gguf", "my parts/p-Q8_0", "dspark-m.gguf"


@pytest.fixture(scope="module")
def files(rorqual, tmp_path_factory):
    """Two models, of which one is in parts, and their drafter."""
    folder = tmp_path_factory.mktemp("made")
    rorqual("synth", "tiny:mxfp4", "--layers", 3, "--draft", "dspark", "-o", folder / "m.gguf")
    split = ("--no-drafter", "--split", "3M", "-o", folder / "part.gguf")
    rorqual("convert", folder / "m.gguf", "--quant", "mxfp4", "-t", 1, *split)
    (drafter,) = set(folder.glob("*.gguf")) - {folder / "m.gguf", *folder.glob("part*")}
    parts = {SPLIT + path.name[len("part") :]: path.read_bytes() for path in folder.glob("part*")}
    assert len(parts) > 1
    return parts | {SMALL: (folder / "m.gguf").read_bytes(), DRAFTER: drafter.read_bytes()}


@pytest.fixture
def hub(any_hub, files):
    any_hub.files = dict(files)
    return any_hub


def listed(rorqual, hub):
    return {model["name"]: model for model in rorqual.json("list", "--json", env=hub.env)}


@pytest.mark.parametrize(
    ("address", "first_file"),
    [
        (f"https://huggingface.co/own/repo/blob/main/{SMALL}", SMALL),
        (f"HTTP://www.HuggingFace.co/own/repo/resolve/main/{SMALL}?download=true#x", SMALL),
        (f"https://huggingface.co/own/repo?show_file_info={SMALL}&a=b", SMALL),
        ("hf.co/own/repo:Q2_K", SMALL),
        (f"hf://own/repo@main/{SMALL}", SMALL),
        ("https://huggingface.co/own/repo/tree/main/my%20parts/", SPLIT),
        ("{endpoint}/own/repo/blob/main/my%20parts/p-Q8_0-00002-of-00009.gguf", SPLIT),
    ],
)
def test_an_address_is_pulled_once_from_the_endpoint(rorqual, hub, address, first_file):
    address = address.format(endpoint=hub.api.url)
    ids = rorqual("tokenize", address, "-p", "a", env=hub.env)
    (model,) = listed(rorqual, hub).values()
    assert model["path"].startswith(str(hub.root / first_file))
    hub.api.seen.clear()
    assert rorqual("tokenize", "-m", address, "-p", "a", env=hub.env) == ids
    rorqual("rm", address, env=hub.env)
    assert not hub.api.seen and not hub.folder.exists()


def test_an_address_brings_its_revision(rorqual, hub):
    rorqual("pull", f"https://huggingface.co/own/repo/blob/refs%2Fpr%2F7/{SMALL}", env=hub.env)
    assert hub.api.seen[0][0].endswith("/revision/refs%2Fpr%2F7")
    ((name, model),) = listed(rorqual, hub).items()
    assert model["revision"] == "refs/pr/7" and rorqual("list", "--names", env=hub.env) == ""
    assert "has not been pulled" in rorqual.refusal("rm", name, env=hub.env)
    rorqual("rm", name, "--revision", "refs/pr/7", env=hub.env)
    assert not hub.folder.exists()


@pytest.mark.parametrize(
    "address",
    [
        "https://example.invalid/own/repo",
        "https://huggingface.co.invalid/own/repo",
        "https://huggingface.co/datasets/own/repo",
        "https://huggingface.co/own",
        "hf.co/own/%2E%2E",
    ],
)
def test_another_address_is_refused_unasked(rorqual, hub, address):
    for command in ("pull", "info", "rm"):
        assert "not the address of" in rorqual.refusal(command, address, status=2, env=hub.env)
    assert not hub.api.seen


def test_a_model_is_removed_without_what_another_needs(rorqual, hub, files):
    for quant in ("Q2_K", "m-q2_k", "Q8_0"):
        rorqual("pull", f"own/repo:{quant}", env=hub.env)
    models = listed(rorqual, hub)
    assert models["own/repo:Q2_K"]["bytes"] == len(files[SMALL]) + len(files[DRAFTER])
    assert rorqual("list", "--names", env=hub.env).split() == list(models)
    table = rorqual.run("list", env=hub.env)
    assert re.search(r"^own/repo:Q8_0 +[\d.]+ MiB  \d{4}-\d\d-\d\d  main$", table.stdout, re.M)
    assert table.stderr == ""
    assert "several models" in rorqual.refusal("rm", "own/repo", env=hub.env)

    freed = rorqual.run("rm", "own/repo:q2_k", env=hub.env).stderr
    assert f"freed {len(files[SMALL]) / 2**20:.1f} MiB" in freed
    assert list(listed(rorqual, hub)) == ["own/repo:Q8_0"]
    assert hub.snapshot() == {name: data for name, data in files.items() if name != SMALL}
    rorqual("rm", "own/repo", env=hub.env)
    assert not hub.folder.exists()
    assert "nothing has been pulled" in rorqual.refusal("rm", "own/repo", env=hub.env)


@pytest.mark.parametrize("tagged", [False, True])
def test_an_earlier_snapshot_keeps_the_blobs_only_if_something_names_it(rorqual, hub, tagged):
    rorqual("pull", "own/repo:Q2_K", env=hub.env)
    earlier = shutil.copytree(hub.root, hub.root.with_name("0" * 40), symlinks=True)
    if tagged:
        (hub.folder / "refs/v1").write_text(earlier.name)
    rorqual("rm", "own/repo:Q2_K", env=hub.env)
    assert hub.folder.exists() == (earlier / SMALL).exists() == tagged


def test_a_checkpoint_goes_without_what_others_put_beside_it(rorqual, hub, demo_model, tmp_path):
    hub.files = {path.name: path.read_bytes() for path in demo_model.glob("*.[js]*")}
    rorqual("pull", "own/repo", env=hub.env)
    (hub.root / "paper.pdf").write_bytes(bytes(2048))
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "mine.safetensors").write_text("mine")
    (hub.root / "linked").symlink_to(outside)
    rorqual("rm", "own/repo", env=hub.env)
    assert {path.name for path in hub.root.iterdir()} == {"paper.pdf", "linked"}
    assert (hub.folder / "refs/main").read_text() == COMMIT
    assert "has not been pulled" in rorqual.refusal("rm", "own/repo", env=hub.env)
    rorqual("rm", "--all", "own/repo", env=hub.env)
    assert not hub.folder.exists() and list(local_hub.files_in(outside)) == ["mine.safetensors"]


def test_an_unfinished_download_is_shown_and_not_removed_while_it_runs(rorqual, hub):
    (hub.folder / "blobs").mkdir(parents=True)
    (hub.folder.with_name("models--some--other") / "blobs").mkdir(parents=True)
    with (hub.folder / "blobs/00.partial").open("wb", buffering=0) as partial:
        partial.write(bytes(2048))
        fcntl.flock(partial, fcntl.LOCK_EX)
        told = rorqual.run("list", env=hub.env).stderr
        assert "own/repo has 2.0 KiB of unfinished" in told and "some/other" not in told
        assert "being downloaded" in rorqual.refusal("rm", "--all", "own/repo", env=hub.env)
    rorqual.refusal("rm", "--all", "own/repo:Q2_K", status=2, env=hub.env)
    rorqual("rm", "--all", "own/repo", env=hub.env)
    assert [path.name for path in hub.folder.parent.iterdir()] == ["models--some--other"]


def test_info_as_json_says_what_its_text_does(rorqual, hub, files):
    arguments = ("info", "own/repo:Q2_K", "--draft", "model", *ON_CPU)
    text, info = rorqual(*arguments, env=hub.env), rorqual.json(*arguments, "--json", env=hub.env)
    model, plan = info["model"], info["plan"]
    assert info["download_bytes"] == len(files[SMALL]) + len(files[DRAFTER])
    assert (info["fits"], info["runs_from"], info["drafter"]["kind"]) == (True, "cpu", "DSpark")
    assert (model["layers"], plan["device"], plan["context"]) == (3, "cpu", 256)
    assert sum(model["bytes_by_type"].values()) == model["weight_bytes"] < len(files[SMALL])
    assert model["active_parameters"] < model["parameters"]
    for label, size in (("weights", model["weight_bytes"]), ("scratch", plan["scratch_bytes"])):
        assert re.search(rf"{label} +{size / 2**20:.1f} MiB", text)
    assert rorqual.json("info", "--json", "--draft=none", *ON_CPU)["drafter"] is None


@pytest.mark.parametrize(
    "arguments", [(), ("pull",), ("list",), ("info", *ON_CPU), ("run", "-p", "a", "-n1", *ON_CPU)]
)
def test_with_no_model_a_command_is_given(rorqual, hub, root, arguments):
    done = rorqual.run(*arguments, env=hub.env)
    name = re.search(r"for this machine .*:\n    rorqual chat (\S+:\S+)", done.stderr)[1]
    assert name in (root / "docs/getting-started.md").read_text()
    assert name not in done.stdout and not hub.api.seen


def test_a_pulled_model_is_suggested_first(rorqual, hub):
    rorqual("pull", "own/repo:Q2_K", env=hub.env)
    assert rorqual.run("info", *ON_CPU, env=hub.env).stderr.endswith("rorqual chat own/repo:Q2_K\n")
    assert "rorqual chat" not in rorqual.run("info", "own/repo", *ON_CPU, env=hub.env).stderr
