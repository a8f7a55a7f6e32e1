"""`pull`, against local servers that behave as the Hub does, and as bad networks do."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hub_fixture
import local_hub
from hub_fixture import TOKEN
from local_hub import COMMIT

any_hub = hub_fixture.hub
NAME = "m-Q2_K.gguf"
ON_CPU = ("--device", "cpu", "-t", 1, "-c", 256)


@pytest.fixture(scope="module")
def made(rorqual, tmp_path_factory):
    """A small model as a checkpoint, as one GGUF with a DSpark file, and in parts."""
    folder = tmp_path_factory.mktemp("made")
    rorqual("synth", "tiny:official", "--layers", 3, "--draft", "dspark", "-o", folder / "official")
    convert = ("convert", folder / "official", "--quant", "mxfp4", "-t", 1)
    rorqual(*convert, "-o", folder / "m.gguf")
    rorqual(*convert, "--no-drafter", "--split", "3M", "-o", folder / "part.gguf")
    return folder


@pytest.fixture(scope="module")
def weights(made):
    return (made / "m.gguf").read_bytes()


@pytest.fixture(scope="module")
def drafter(made):
    return (made / "dspark-m.gguf").read_bytes()


@pytest.fixture
def hub(any_hub, weights):
    any_hub.files = {"README.md": b"hi", NAME: weights}
    return any_hub


def contents(folder):
    return {name: path.read_bytes() for name, path in local_hub.files_in(folder).items()}


def parts(made, stem):
    found = {stem + path.name[len("part") :]: path.read_bytes() for path in made.glob("part-*")}
    assert len(found) > 1
    return found


def offers(message):
    return re.findall(r"^ *[\d.]+ .iB  (\S+)$", message, re.MULTILINE)


def test_a_checkpoint_comes_without_its_extras(rorqual, hub, demo_model):
    needed = {p.name: p.read_bytes() for p in demo_model.glob("*") if p.suffix != ".md"}
    needed["encoding/encoding_dsv4.py"] = b"REASONING_EFFORT_PROMPTS = {}"
    hub.files = needed | {"inference/config.json": b"{}", "paper.pdf": bytes(5000)}
    path = Path(rorqual("pull", "own/repo", env=hub.env).strip())
    assert path == hub.root
    assert hub.snapshot() == needed
    assert (hub.folder / "refs/main").read_text() == COMMIT
    digest = hashlib.sha256(needed["tokenizer.json"]).hexdigest()
    assert (path / "tokenizer.json").readlink() == Path("../../blobs", digest)
    hub.api.seen.clear()
    assert re.search("chat format +0731\n", rorqual("info", "-m", "own/repo", *ON_CPU, env=hub.env))
    assert not hub.api.seen


def test_the_token_stays_with_the_endpoint(rorqual, hub):
    rorqual("pull", "own/repo", env=hub.env)
    assert {headers["Authorization"] for _, headers in hub.api.seen} == {f"Bearer {TOKEN}"}
    assert {headers["Authorization"] for _, headers in hub.store.seen} == {None}


def test_a_quant_brings_its_parts_and_no_others(rorqual, hub, made, weights):
    wanted = parts(made, "a b/m-Q2_K")
    others = ("m-Q2_K_S.gguf", "m-IQ2XXS-w2Q2K-chat.gguf", "a b/m-Q2_K-00002-of-00009.gguf")
    hub.files = wanted | dict.fromkeys(others, weights)
    assert "-00001-of-" in rorqual("pull", "own/repo:q2_k", env=hub.env)
    assert hub.snapshot() == wanted
    assert rorqual("pull", "own/repo:IQ2XXS", env=hub.env).endswith("-chat.gguf\n")


def test_every_choice_is_offered_by_a_name_that_picks_it(rorqual, hub, made, weights):
    models = ["Q2.gguf", "m-Q2.gguf", "a/n.gguf", "b/n.gguf", "n (new).gguf", "m-Q4-imatrix.gguf"]
    others = ["m-imatrix.gguf", "imatrix.gguf", "mmproj-F16.gguf", "m-Vision-Encoder.gguf"]
    split = parts(made, "m-Q2")
    hub.files = dict.fromkeys(models, weights) | split | dict.fromkeys(others, b"other")
    message = rorqual.refusal("pull", "own/repo", env=hub.env)
    assert "several models" in message
    picked = [rorqual("pull", name, env=hub.env).strip() for name in offers(message)]
    assert sorted(picked) == sorted(str(hub.root / name) for name in [*models, min(split)])
    assert offers(rorqual.refusal("pull", "own/repo:n", env=hub.env)) == [
        "own/repo:a-n",
        "own/repo:b-n",
    ]
    hub.files |= contents(made / "official")
    missed = rorqual.refusal("pull", "own/repo:Q9", env=hub.env)
    assert offers(missed) == ["own/repo:official", *offers(message)]
    hub.files = dict.fromkeys(others[1:], b"other")
    assert "holds no model" in rorqual.refusal("pull", "own/repo", env=hub.env)


def test_m_downloads_once_and_then_needs_no_network(rorqual, hub, made, drafter):
    hub.files = {f"Q2_K/{NAME}": hub.files[NAME], "dspark-other.gguf": drafter}
    command = ("run", "-p", "hello", "-n", 4, "--seed", 1, *ON_CPU, "-m")
    text = rorqual(*command, made / "m.gguf")
    assert "rorqual pull own/repo" in rorqual.refusal(*command, "own/repo", env=hub.env)
    assert not hub.api.seen
    for name in ("own/repo:Q2_K", "own/repo:Q2_K", "own/repo:q2_k", "own/repo"):
        done = rorqual.run(*command, name, env=hub.env)
        assert done.stdout == text and f"from {hub.root}/dspark-other.gguf" in done.stderr
        assert bool(hub.api.seen) == ("downloading" in done.stderr)
        hub.api.seen.clear()
        hub.refusal = (404, "RepoNotFound")


def test_a_bare_name_is_the_one_model_that_was_pulled(rorqual, hub, weights):
    command = ("tokenize", "-m", "own/repo", "-p", "hello")
    rorqual("pull", "own/repo", "--revision", COMMIT, env=hub.env)
    ids = rorqual(*command, env=hub.env)
    rorqual("pull", "own/repo", env=hub.env)
    shutil.rmtree(hub.folder / ".rorqual")  # as Hugging Face's own tools leave it
    assert rorqual(*command, env=hub.env) == ids
    hub.files["m-Q4_K.gguf"] = weights + bytes(32)
    for quant in ("Q2_K", "Q4_K"):
        rorqual("pull", f"own/repo:{quant}", env=hub.env)
    assert "\n  own/repo:Q2_K\n  own/repo:Q4_K" in rorqual.refusal(*command, env=hub.env)
    shutil.rmtree(hub.folder / ".rorqual")
    for quant in ("Q2_K", "Q4_K"):
        rorqual("pull", f"own/repo:{quant}", "--revision", "v1", env=hub.env)
    assert f"\n  {hub.root}/m-Q4_K.gguf" in rorqual.refusal(*command, env=hub.env)


@pytest.mark.parametrize("path", ["models/absent", "absent/m.gguf"])
def test_a_mistyped_path_stays_off_the_network(rorqual, hub, root, path):
    assert "no model at" in rorqual.refusal("info", "-m", path, env=hub.env, cwd=root)
    assert not hub.api.seen


def test_a_drafter_that_does_not_suit_is_not_downloaded(rorqual, hub, weights, drafter):
    hub.files |= {f"dspark-{NAME}": weights, "dspark/dspark-b.gguf": drafter}
    rorqual("pull", "own/repo", "--no-drafter", env=hub.env)
    assert set(hub.snapshot()) == {NAME}
    notices = rorqual.run("pull", "own/repo", env=hub.env).stderr
    assert f"own/repo/dspark-{NAME} is a model, not a drafter" in notices
    assert set(hub.snapshot()) == {NAME, "dspark/dspark-b.gguf"}
    assert "dspark/dspark-b.gguf" in rorqual("info", "-m", "own/repo", *ON_CPU, env=hub.env)


@pytest.mark.parametrize("form", ["gguf", "parts", "checkpoint"])
def test_a_look_fetches_headers_and_keeps_nothing(rorqual, hub, made, drafter, form):
    hub.files = {
        "gguf": hub.files | {"dspark-m.gguf": drafter},
        "parts": parts(made, "Q2/m") | {"dspark-m.gguf": drafter},
        "checkpoint": contents(made / "official"),
    }[form]
    seen = rorqual("info", "-m", "own/repo", *ON_CPU, env=hub.env)
    assert "DSpark" in seen and "It fits this machine" in seen and "scratch/" not in seen
    assert sum(hub.sent) < sum(map(len, hub.files.values())) / 3
    dry = rorqual("pull", "own/repo", "--dry-run", env=hub.env)
    assert "to download" in dry and "It fits this machine" in dry
    assert not hub.home.exists()

    def facts(text):
        return re.sub(r"  (to download|from|total) .*\n", "", text)

    rorqual("pull", "own/repo", env=hub.env)
    assert facts(rorqual("info", "-m", "own/repo", *ON_CPU, env=hub.env)) == facts(seen)


def test_a_look_tells_of_a_full_disk(rorqual, hub):
    hub.lfs_changes = {"size": 15 << 40}
    done = rorqual.run("pull", "own/repo", "--dry-run", env=hub.env)
    assert done.returncode == 0 and "GB free" in done.stderr and not hub.home.exists()


def test_what_cannot_run_is_refused_before_its_weights_come(rorqual, hub, made, weights):
    checkpoint, split = contents(made / "official"), parts(made, "m")
    config = json.loads(checkpoint["config.json"])

    def with_config(**changes):
        return checkpoint | {"config.json": json.dumps(config | changes).encode()}

    def without(files, unwanted):
        return {name: data for name, data in files.items() if name != unwanted}

    for files, words in [
        (with_config(model_type="deepseek_v3"), "own/repo/config.json has the architecture"),
        (with_config(n_routed_experts=8), "is missing"),
        (without(checkpoint, "tokenizer.json"), "own/repo/tokenizer.json is missing"),
        ({NAME: weights.replace(b"deepseek4", b"deepseek2")}, "'deepseek2'"),
        ({NAME: weights.replace(b"joyai-llm", b"other-llm")}, "the splitter 'other-llm'"),
        (
            {NAME: weights.replace(b"blk.2.attn_kv.", b"blk.9.attn_kv.")},
            "attn_kv.weight is missing",
        ),
        ({NAME: weights[:-100]}, f"own/repo/{NAME} is truncated"),
        ({NAME: bytes(len(weights))}, "not a GGUF file"),
        (without(split, max(split)), f"own/repo/{max(split)} is missing"),
    ]:
        hub.files = files
        hub.sent.clear()
        assert words in rorqual.refusal("pull", "own/repo", env=hub.env)
        assert sum(hub.sent) < len(weights) / 3 and not hub.home.exists()


@pytest.mark.parametrize(
    ("faults", "ranges"),
    [
        (["drop"] * 7, [None] + [f"bytes={5000 * n}-" for n in range(1, 8)]),
        (["stall"], [None, "bytes=5000-"]),
        ([503, 429], [None] * 3),
        (["short range"] * 2, [None, "bytes=5000-", "bytes=10000-"]),
        (["drop", "early range"], [None, "bytes=5000-", "bytes=9900-"]),
        (["drop", "late range"], [None, "bytes=5000-", "bytes=5000-"]),
        (["drop", "ignore range"], [None, "bytes=5000-"]),
        (["drop", "corrupt"], [None, "bytes=5000-", None]),
        (["page", "unsized page"], [None] * 3),
    ],
)
def test_a_bad_network_is_outlasted(rorqual, hub, weights, faults, ranges):
    hub.faults = faults
    rorqual("pull", "own/repo", "--timeout", 1, env=hub.env)
    assert hub.snapshot() == {NAME: weights}
    assert hub.ranges() == ranges


@pytest.mark.parametrize("fault", ["drop", "ignore range", "page", "unsized page", "short range"])
def test_headers_outlast_it_too(rorqual, hub, fault):
    hub.header_faults = [fault]
    assert "It fits" in rorqual("info", "-m", "own/repo:Q2_K", *ON_CPU, env=hub.env)
    assert not hub.header_faults and not hub.ranges()


@pytest.mark.parametrize("page", ["page", "empty page", "unsized page", "long unsized page"])
def test_an_error_page_leaves_a_partial_download_alone(rorqual, hub, weights, page):
    hub.faults = ["drop", page, 403]
    assert "HTTP 403" in rorqual.refusal("pull", "own/repo", env=hub.env)
    assert [path.read_bytes() for path in hub.folder.glob("blobs/*")] == [weights[:5000]]


@pytest.mark.parametrize(
    ("fault", "words"), [("rate limit", "rate limit"), ("retry after", "busy")]
)
def test_a_wait_is_announced(rorqual, hub, fault, words):
    hub.faults = [fault]
    done = rorqual.run("pull", "own/repo", env=hub.env)
    assert done.returncode == 0 and re.search(f"{words}.*waiting 1 s", done.stderr)


def test_a_large_file_is_asked_for_in_pieces(rorqual, hub):
    hub.faults, hub.lfs_changes = ["short range", 403], {"size": (1 << 30) + 4000}
    assert "HTTP 403" in rorqual.refusal("pull", "own/repo", env=hub.env)
    assert hub.ranges() == [f"bytes=0-{(1 << 30) - 1}", "bytes=5000-"]


def test_huggingface_hub_finds_the_file_in_its_cache(rorqual, hub):
    theirs = pytest.importorskip("huggingface_hub")
    path = rorqual("pull", "own/repo", env=hub.env).strip()
    assert theirs.try_to_load_from_cache("own/repo", NAME, hub.folder.parent) == path
    assert not theirs.scan_cache_dir(hub.folder.parent).warnings


def test_a_second_run_carries_on_and_a_third_fetches_nothing(rorqual, hub, weights):
    hub.faults = ["drop", 403]
    assert "HTTP 403" in rorqual.refusal("pull", "own/repo", env=hub.env)
    assert hub.snapshot() == {}
    rorqual("pull", "own/repo", env=hub.env)
    assert hub.ranges() == [None, "bytes=5000-", "bytes=5000-"]
    hub.store.seen.clear()
    rorqual("pull", "own/repo", env=hub.env)
    assert not hub.store.seen and hub.snapshot() == {NAME: weights}


def replace_link(path, data):
    path.unlink()
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "ranges"),
    [
        (lambda path, data: path.write_bytes(data[:-9] + b"?" + data[-8:]), [None]),
        (lambda path, data: path.write_bytes(bytes(len(data))), [None]),
        (lambda path, data: path.write_bytes(data + b"more"), [None]),
        (lambda path, data: path.write_bytes(data[:7000]), ["bytes=7000-"]),
        (lambda path, data: path.resolve().unlink(), [None]),
        (lambda path, data: path.unlink(), []),
        (lambda path, data: replace_link(path, bytes(len(data))), []),
        (lambda path, data: (path.resolve().unlink(), replace_link(path, data)), []),
    ],
)
@pytest.mark.parametrize("name", [NAME, "dspark-m.gguf"])
def test_a_damaged_file_is_repaired(rorqual, hub, drafter, name, damage, ranges):
    hub.files = {NAME: hub.files[NAME], "dspark-m.gguf": drafter}
    rorqual("pull", "own/repo", env=hub.env)
    damage(hub.root / name, hub.files[name])
    hub.store.seen.clear()
    rorqual("pull", "own/repo", env=hub.env)
    assert hub.snapshot() == hub.files and hub.ranges() == ranges


def test_a_damaged_small_file_is_repaired_and_named(rorqual, hub, demo_model):
    hub.files = contents(demo_model)
    rorqual("pull", "own/repo", env=hub.env)
    path = hub.root / "generation_config.json"
    path.write_text(path.read_text().replace("1.0", "9.0"))
    assert f"{path.name} was damaged" in rorqual.run("pull", "own/repo", env=hub.env).stderr
    assert path.read_bytes() == hub.files[path.name]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"faults": ["corrupt"] * 2}, "wrong checksum"),
        ({"refusal": (403, "GatedRepo")}, "accept its terms"),
        ({"refusal": (401, "RepoNotFound")}, "check its name"),
        ({"refusal": (404, "RevisionNotFound")}, "no such revision"),
        ({"files": {"../../../m.gguf": bytes(2000)}}, "outside the repository"),
        ({"commit": "../elsewhere"}, "names no commit"),
        ({"lfs_changes": {"oid": "../" * 21 + "x"}}, "no checksum"),
        ({"lfs_changes": {"size": 15 << 40}}, "GB free"),
        ({"lfs_changes": {"size": 2000}}, f"more of {NAME} than it listed"),
    ],
)
def test_failures_are_explained_and_leave_no_file(rorqual, hub, tmp_path, change, words):
    vars(hub).update(change)
    assert words in rorqual.refusal("pull", "own/repo", env=hub.env)
    assert not [path for path in tmp_path.rglob("*") if not path.is_dir()]


@pytest.mark.parametrize("name", ["repo", "../repo", "own/..", "own/repo/more", "own/repo:a/b"])
def test_a_malformed_name_is_wrong_usage(rorqual, hub, name):
    assert "OWNER/REPO" in rorqual.refusal("pull", name, status=2, env=hub.env)


def test_the_local_hub_serves_a_folder_and_can_free_it(rorqual, hub, weights, tmp_path):
    source = tmp_path / "served/m.gguf"
    source.parent.mkdir()
    data = weights.ljust(local_hub.NEVER_CONSUMED + 2 * local_hub.STEP, b"x")
    source.write_bytes(data)
    command = [sys.executable, "-S", local_hub.__file__, source.parent, "--consume"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            env = hub.env | {"HF_ENDPOINT": server.stdout.readline().strip()}
            assert Path(rorqual("pull", "own/repo", env=env).strip()).read_bytes() == data
        finally:
            server.kill()
    assert source.read_bytes()[local_hub.NEVER_CONSUMED :][: local_hub.STEP] == bytes(
        local_hub.STEP
    )
