"""The PyTorch reference against the goldens, and the check that is built on it."""

import json
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is absent; `make test-reference` installs it")

from safetensors.torch import load_file  # noqa: E402
from tokenizers import Tokenizer  # noqa: E402

import deep_v41  # noqa: E402
from deepseek41.loading import load  # noqa: E402
from serving import Server  # noqa: E402

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def models(root, tmp_path_factory):
    deep = tmp_path_factory.mktemp("deep-v41")
    deep_v41.write(deep, root / "models/tiny-v41")
    return {name: root / "models" / name for name in ("tiny-v4", "tiny-v41")} | {"deep-v41": deep}


def errors_of(model, path, simulate):
    golden = json.loads(path.read_text())
    logprobs = model(torch.tensor([golden["ids"]]), simulate)[0].log_softmax(-1)
    got = logprobs.gather(1, torch.tensor(golden["top_ids"]))
    return (got - torch.tensor(golden["top_logprobs"])).abs()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("name", "golden"), [("tiny-v4", "golden/prompt-0260"), ("tiny-v41", "golden-v41/prompt-0700")]
)
def test_unrounded_logprobs_equal_the_goldens(outside_fixture, models, name, golden, packed):
    path = outside_fixture(f"{golden}.nosim.json")
    assert errors_of(load(models[name], packed=packed), path, simulate=False).max() < 1e-4


@pytest.mark.parametrize(
    ("name", "golden", "median", "mean"),
    [
        ("tiny-v4", "prompt-0700", 1e-3, 2e-3),
        ("tiny-v41", "v41/prompt-1500", 1e-3, 2e-3),
        ("deep-v41", "v41/deep-0701", 6e-5, 1.5e-4),
    ],
)
def test_rounded_logprobs_are_within_the_float32_limits(root, models, name, golden, median, mean):
    path = root / f"tests/golden/{golden}.json"
    errors = errors_of(load(models[name]), path, simulate=True).mean(1)
    assert errors.median() < median and errors.mean() < mean


def test_v41s_drafts_equal_the_goldens(root, models):
    golden = load_file(root / "tests/golden/v41/deep-dspark.safetensors")
    model, taps, anchors = load(models["deep-v41"]), [], golden["positions"].long()
    chosen = model.head(model.hidden(golden["ids"][None].long(), taps=taps)).argmax(-1)
    block = model.draft_block(taps, anchors[None], chosen[:, anchors])
    assert block.ids[0].tolist() == golden["draft_ids"][anchors].tolist()
    assert (block.logits[0] - golden["logits"]).abs().mean() < 6e-4
    assert (block.confidence[0] - golden["confidence"][anchors]).abs().mean() < 6e-4


def test_mtp_drafts_equal_the_official_codes(outside_fixture, demo_model):
    golden = load_file(outside_fixture("golden/mtp.nosim.safetensors"))
    logits = load(demo_model).draft(golden["ids"][None].long(), simulate=False)[0]
    assert (logits[golden["positions"]] - golden["logits"]).abs().max() < 1e-4


def dspark_drafts(model, ids, _):
    taps = []
    model.streams(ids[:, :-1], taps=taps)
    return model.draft_block(taps, torch.tensor([[ids.shape[1] - 2]]), ids[:, -1:]).ids[0, 0, 1:]


def mtp_drafts(model, ids, count):
    """Each further draft starts from the block's own output."""
    block, states, following = model.mtp[0], model.streams(ids[:, :-1]), ids[:, 1:]
    for _ in range(count):
        joined = block.join(states, model.embed.rows(following))
        last = block(joined, following, model.context(block, following, True))[0][:, -1:]
        states = torch.cat([states, last], 1)
        following = torch.cat([following, model.logits(last, block).argmax(-1)], 1)
    return following[0, -count:]


@pytest.mark.parametrize("mode", [("--exact",), ()], ids=["exact", "default"])
@pytest.mark.parametrize(
    ("drafts", "count"), [(mtp_drafts, 1), (mtp_drafts, 3), (dspark_drafts, 5)]
)
def test_the_accepted_length_is_the_references(
    root, rorqual, demo_model, demo_dspark, drafts, count, mode
):
    """Greedy, on prose. The reference drafts along the text that the engine wrote."""
    folder = demo_dspark if drafts is dspark_drafts else demo_model
    model = load(folder)
    prose = json.loads((root / "tests/golden/prompt-0260.json").read_text())["ids"]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    id_of = {tokenizer.decode([i], False): i for i in range(tokenizer.get_vocab_size())}
    accepted = rounds = 0
    with Server(rorqual, "-m", folder, "--draft=model", f"--draft-tokens={count}", *mode) as server:
        for start in range(1, 241, 20):
            ids = [0, *prose[start : start + 20]]
            at = len(ids) + 1
            body = {"prompt": ids, "max_tokens": 32, "temperature": 0, "logprobs": 0}
            (choice,) = server.call("/v1/completions", body | {"ignore_eos": True})["choices"]
            ids += [id_of[piece] for piece in choice["logprobs"]["tokens"]]
            while at < len(ids) - 1:
                with torch.no_grad():
                    guesses = drafts(model, torch.tensor([ids[:at]]), count)[: len(ids) - 1 - at]
                right = int((guesses == torch.tensor(ids[at:][: len(guesses)])).cumprod(0).sum())
                accepted, rounds, at = accepted + right, rounds + 1, at + right + 1
        totals = server.metrics()
    ours = totals["accepted_tokens_total"] / totals["draft_rounds_total"]
    print(f"accepted a round: {ours:.3f}; the reference {accepted / rounds:.3f} in {rounds} rounds")
    assert ours == pytest.approx(accepted / rounds, rel=0.05)


def test_a_gguf_of_mixed_types_gives_llama_cpps_answer(outside_fixture):
    model = load(outside_fixture("gguf/tiny-v4-mix-00001-of-00002.gguf"), packed=True)
    question = [0, 1520, 696, 314, 223, 22, 25, 415, 223, 21, 26, 33, 1521, 1524]
    answer = [22, 25, 415, 223, 21, 26, 441, 223, 26, 23, 16, 1]
    assert model(torch.tensor([question + answer]))[0, 13:-1].argmax(-1).tolist() == answer


def test_a_gguf_of_v41_gives_the_checkpoints_answers(root, outside_fixture):
    model = load(outside_fixture("gguf/tiny-v41-Q4_K_M.gguf"), packed=True)
    golden = json.loads((root / "tests/golden/v41/prompt-0127.json").read_text())
    answer = golden["greedy"]
    logits = model(torch.tensor([golden["ids"] + answer]))[0, -len(answer) - 1 : -1]
    assert logits.argmax(-1).tolist() == answer


def verdicts(root, rorqual, device, *arguments):
    """How many of the engine's rows passed, and how many planted faults were caught."""
    check = [sys.executable, root / "tools/check_full_width.py", "--rorqual", rorqual.path]
    done = subprocess.run([*check, "--devices", device, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.count(" ok\n"), done.stdout.count(" caught\n")


def test_the_full_width_check_passes_and_catches_its_faults(root, rorqual, demo_model, device):
    """Only in float32: the demo model leans too little on far rows for BF16 to show the third."""
    assert verdicts(root, rorqual, device, "--models", demo_model, "--only", "exact") == (3, 6)


@pytest.mark.parametrize(("quant", "name"), [("official", "m"), ("q2", "m.gguf")])
def test_the_full_width_check_of_v41(root, rorqual, device, tmp_path, quant, name):
    rorqual("synth", f"tiny-v41:{quant}", "--layers", 5, "-o", tmp_path / name)
    assert verdicts(root, rorqual, device, "--models", tmp_path / name) == (8, 12)


def test_the_full_width_check_sees_wrong_candidates(root, rorqual, device):
    assert verdicts(root, rorqual, device, "--models", "tiny-v41:candidates") == (6, 5)
