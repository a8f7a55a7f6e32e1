"""`rorqual check`. tests/measure/test_check.c plants wrong kernels."""

import re
import shutil

import numpy as np
import pytest

from checkpoint_files import Stored, read_checkpoint, write_checkpoint

STEPS = ["decode 1", "decode 6", "decode 32"]


def steps_of(report):
    return re.findall(r"(?:prefill|decode) \d+", report)


def test_a_users_model_passes_and_the_report_names_no_path(rorqual, demo_model, tmp_path, device):
    model = shutil.copytree(demo_model, tmp_path / "secret-project")
    report = rorqual("check", "-m", model, "--device", device, "-t", 1)
    assert report.splitlines()[-1].startswith("PASSED")
    assert steps_of(report)[0] == "prefill 288" and steps_of(report)[-3:] == STEPS
    assert re.search(r"types .* FP8 FP4\n +plan +batch \d+", report)
    assert "secret" not in report and str(tmp_path.parent) not in report


def test_one_mix_in_batches_shorter_than_the_prompt(rorqual, device):
    model = ("--synthetic", "tiny:mixed-iq2", "--layers", 3, "--experts", 12)
    report = rorqual("check", *model, "--batch", 64, "--device", device, "-t", 1)
    assert "Random tiny:mixed-iq2: 3 layers of width 256, 12 experts" in report
    assert steps_of(report) == ["prefill 64", *STEPS]
    assert report.splitlines()[-1].startswith("PASSED")


def test_a_v41_model_passes(rorqual, root, device):
    report = rorqual("check", "-m", root / "models/tiny-v41", "--device", device, "-t", 1)
    assert steps_of(report)[0] == "prefill 288" and report.splitlines()[-1].startswith("PASSED")


def test_random_v41_is_also_checked_where_it_prunes(rorqual, device):
    model = ("--synthetic", "tiny-v41:official", "--layers", 3)
    report = rorqual("check", *model, "--device", device, "-t", 1)
    assert "candidates pruned: 3 layers" in report and steps_of(report).count("decode 32") == 2
    assert report.splitlines()[-1].startswith("PASSED")


def test_damaged_weights_are_not_blamed_on_the_device(rorqual, demo_model, tmp_path):
    tensors = read_checkpoint(demo_model)
    shape = tensors["head.weight"].array.shape
    tensors["head.weight"] = Stored("F32", np.full(shape, np.nan, np.float32))
    model = write_checkpoint(tmp_path / "model", tensors, like=demo_model)
    done = rorqual.run("check", "-m", model, "--device", "cpu", "-t", 1)
    assert done.returncode == 1 and "damaged" in done.stderr
    assert "PASSED" not in done.stdout and "FAILED" not in done.stdout


@pytest.mark.parametrize(
    "options", [("--layers", 2), ("--synthetic", "flash"), ("--synthetic", "tiny:q2", "-m", "x")]
)
def test_wrong_usage_is_refused(rorqual, options):
    assert re.search("--synthetic|PRESET:QUANT", rorqual.refusal("check", *options, status=2))
