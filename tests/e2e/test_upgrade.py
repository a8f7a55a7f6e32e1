"""What users stored with 0.1.0, and programs compiled against it, keep working.

tests/data/release-0.1.0/README.md says how the files were made.
"""

import re
import subprocess
import tarfile

import gguf
import numpy as np
import pytest

from serving import Server

QUICK = ("--device", "cpu", "-t", 1)
RELEASE_PERPLEXITY = 234850  # of the GGUF on the text, under --exact


@pytest.fixture(scope="module")
def release(root):
    return root / "tests/data/release-0.1.0"


@pytest.fixture(scope="module")
def stored(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(release / "files.tar.xz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


@pytest.mark.parametrize("draft", ["none", "mtp", "dspark"])
def test_a_disk_cache_resumes(rorqual, release, stored, demo_model, demo_dspark, draft):
    cache = stored / "cache"
    folders, files = set(cache.iterdir()), set(cache.glob("*/*"))
    model = demo_dspark if draft == "dspark" else demo_model
    body = {"max_tokens": 1, "temperature": 0, "logprobs": 3}

    def best_scores(reply, position):
        return list(reply["choices"][0]["logprobs"]["top_logprobs"][position].values())[:3]

    with Server(rorqual, "-m", model, "--draft", draft, "--cache-dir", cache) as server:
        ids = server.call("/tokenize", {"prompt": (release / "text.txt").read_text()})["tokens"]
        body["prompt"] = ids + ids[:3]
        warm = server.call("/v1/completions", body)
        cold = server.call("/v1/completions", body | {"echo": True})  # never from the cache
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == len(ids) > 256
    # The state may come from another instruction set, whose products round otherwise.
    assert best_scores(warm, 0) == pytest.approx(best_scores(cold, len(ids) + 3), abs=0.1)
    assert set(cache.iterdir()) == folders and files <= set(cache.glob("*/*"))


def test_a_converted_model_scores_as_it_did(rorqual, release, stored):
    scoring = ("-m", stored / "gguf/model.gguf", "-f", release / "text.txt", "--exact", "--json")
    perplexity = rorqual.json("score", *scoring, *QUICK)["perplexity"]
    assert perplexity == pytest.approx(RELEASE_PERPLEXITY, rel=2e-3)


@pytest.mark.parametrize("draft, release_accepted", [("mtp", 4), ("dspark", 10)])
def test_a_converted_drafter_is_found_and_guesses_as_well(rorqual, stored, draft, release_accepted):
    reply = ("-p", "Hello", "-n", 40, "--seed", 1, "--ignore-eos", "--exact", "--draft", draft)
    done = rorqual.run("run", "-m", stored / "gguf/model.gguf", *reply, *QUICK, errors="replace")
    assert done.returncode == 0 and f"{draft}-model.gguf" in done.stderr, done.stderr
    assert int(re.search(r"(\d+) of \d+ drafts accepted", done.stderr)[1]) >= release_accepted


def test_an_importance_matrix_weighs_as_a_new_one(rorqual, release, stored, demo_model, tmp_path):
    def experts(name, *options):
        path = tmp_path / f"{name}.gguf"
        recipe = ("--quant", "lossless", "--type", "exps=Q2_K", "--no-drafter")
        done = rorqual.run("convert", demo_model, *recipe, "-o", path, "-t", 1, *options)
        assert done.returncode == 0, done.stderr
        assert ("knowing nothing of their inputs" in done.stderr) == (not options)
        tensors = [t for t in gguf.GGUFReader(path).tensors if "_exps" in t.name]
        return np.stack([gguf.dequantize(t.data, t.tensor_type).ravel() for t in tensors])

    new = tmp_path / "imatrix.gguf"
    rorqual("imatrix", "-m", demo_model, "-f", release / "text.txt", "-o", new, "--exact", *QUICK)
    wanted = experts("new", "--imatrix", new)
    with_stored = abs(experts("stored", "--imatrix", stored / "imatrix.gguf") - wanted).mean(1)
    with_none = abs(experts("none") - wanted).mean(1)
    assert (with_stored < with_none / 10).all()


@pytest.mark.slow  # a sanitized library links only into a sanitized program
def test_a_program_built_with_the_old_header_answers(rorqual, stored, demo_model, tmp_path):
    build, program = rorqual.path.parent, tmp_path / "ask"
    library = [build / "librorqual.so.0", f"-Wl,-rpath,{build}"]
    subprocess.run(["cc", "-I", stored, stored / "ask.c", "-o", program, *library], check=True)
    answer = subprocess.check_output([program, demo_model, "What is 47 + 38?"], text=True)
    assert answer == "47 + 38 = 85.\n"
