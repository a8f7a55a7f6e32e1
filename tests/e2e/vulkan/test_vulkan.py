"""The Vulkan back end, on the driver and under the validation layer that $VULKAN_SDK holds.

`make test-vulkan` installs those. The driver is in software, so each test is the least that takes
its path. pretending_loader.c passes it off as a GPU. Default mode then uses cooperative matrices
and integer dots, and --exact the plain shaders.
"""

import os
import re
from pathlib import Path

import pytest

from conftest import Program
from rescaled import Model

SDK = Path(os.environ["VULKAN_SDK"])
VALIDATED = os.environ | {
    "REAL_LOADER": str(SDK / "lib/libvulkan.so.1"),
    "PRETEND": "gpu",
    "VK_DRIVER_FILES": str(next(SDK.glob("share/vulkan/icd.d/lvp_icd.*.json"))),
    "VK_LAYER_PATH": str(SDK / "share/vulkan/explicit_layer.d"),
    "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    "RORQUAL_GPU": "vulkan",
}
PLAIN_GPU = "gpu, no dots, no matrices"
SMALL = ("-t", 1, "-c", 512, "--temp", 0)
SUM = ("run", "-p", "What is 47 + 38?", "--draft", "none", *SMALL)


@pytest.fixture
def validated(rorqual, root):
    def run(*arguments, program=rorqual, status=0, **variables):
        """The finished process, of which the validation layer has no complaint."""
        libraries = {"LD_LIBRARY_PATH": f"{rorqual.path.parent}/tests/pretending:{SDK}/lib"}
        done = program.run(*arguments, env=VALIDATED | libraries | variables, cwd=root)
        output = done.stdout + done.stderr
        assert done.returncode == status and "Validation" not in output, output
        return done

    return run


def run_in_c(rorqual, validated, name, *arguments, **variables):
    done = validated(*arguments, program=Program(rorqual.path.parent / "tests" / name), **variables)
    assert "[       OK ]" in done.stdout and "SKIPPED" not in done.stdout


def test_each_weight_type_in_the_plain_shaders(rorqual, validated):
    """The others have the same decoders, and take three times as long to compile."""
    arguments = ("--device", "vulkan", "test_block_types")
    run_in_c(rorqual, validated, "test_operations", *arguments, PRETEND=PLAIN_GPU)


@pytest.mark.parametrize(
    "command",
    [
        ("test_operations", "--device", "vulkan", "test_v41"),
        ("test_operations", "--device", "vulkan", "test_ragged*"),
        ("test_operations", "--device", "vulkan", "test_drafters"),
        ("test_operations", "--device", "vulkan", "test_draws"),
        ("test_short_goldens", "vulkan"),
        ("test_v41_goldens", "", "vulkan_*_short_prompts"),
    ],
    ids=" ".join,
)
def test_in_c(rorqual, validated, command):
    run_in_c(rorqual, validated, *command)


def test_the_layer_and_the_fast_paths_are_in_use(validated):
    model = ("--synthetic", "tiny:q2", "--layers", 2, "--batch", 64)
    done = validated("check", *model, "--device", "vulkan", "-t", 1, VK_LOADER_DEBUG="layer")
    assert 'Insert instance layer "VK_LAYER_KHRONOS_validation"' in done.stderr
    assert "; integer dots; cooperative matrices" in done.stdout
    assert done.stdout.splitlines()[-1].startswith("PASSED")


def test_wider_subgroups_with_neither_fast_path(validated):
    """lavapipe crashes with more than 16 lanes, and in cooperative matrices with more than 8."""
    model = ("--synthetic", "tiny:q2", "--layers", 2, "--batch", 64)
    gpu = {"PRETEND": PLAIN_GPU, "LP_NATIVE_VECTOR_WIDTH": "512"}
    done = validated("check", *model, "--device", "vulkan", "-t", 1, **gpu)
    assert "subgroups of 16; no integer dots; no cooperative matrices" in done.stdout
    assert done.stdout.splitlines()[-1].startswith("PASSED")


@pytest.mark.parametrize(("model", "drafter"), [("tiny-v4", "mtp"), ("tiny-v4-dspark", "dspark")])
def test_drafts_leave_the_text_alone(validated, model, drafter):
    story = ("run", "-m", f"models/{model}", "--raw", "-p", "It was the best of", "-n", 16, *SMALL)
    drafted = validated(*story, "--device", "vulkan", "--draft", drafter, "--draft-tokens", 3)
    assert re.search(r"\b[1-9]\d* of \d+ drafts accepted", drafted.stderr)
    assert drafted.stdout == validated(*story, "--device", "vulkan", "--draft", "none").stdout


@pytest.mark.parametrize("model", ["tiny-v4", "tiny-v41"])
def test_it_reads_the_cache_files_of_the_cpu(validated, root, model, tmp_path):
    prose = " ".join((root / "LICENSE").read_text().split()[:110])
    ask = ("run", "-m", f"models/{model}", "--raw", "-p", prose, "-n", 8, "--cache-dir", tmp_path)
    options = ("--exact", "--draft", "none", *SMALL, "-c", 1024)
    wrote = validated(*ask, *options, "--device", "cpu")
    read = validated(*ask, *options, "--device", "vulkan")
    tokens, cached = map(int, re.search(r"(\d+) tokens \((\d+) cached", read.stderr).groups())
    assert tokens > 256 and cached == tokens - 1  # a whole page, and a tail
    assert read.stdout == wrote.stdout


def test_the_profile_times_each_stage(validated):
    brief = ("--prefill", 10, "--decode", 2, "-t", 1)
    report = validated("bench", "--profile", "--device", "vulkan", *brief).stdout
    times = re.findall(r"^  (?:attention|experts up|total) +([\d.]+) ", report, re.MULTILINE)
    assert len(times) == 6 and all(float(time) > 0 for time in times)


def test_auto_takes_a_gpu_but_no_software_driver(validated):
    no_cuda = {"CUDA_VISIBLE_DEVICES": ""}
    on_gpu = validated(*SUM, "-n", 1, "--exact", **no_cuda).stderr
    assert "device vulkan" in on_gpu and "CUDA was passed over: " in on_gpu
    assert "device cpu" in validated(*SUM, PRETEND="nothing", **no_cuda).stderr
    assert "device cpu" in validated(*SUM, "--hosts", "localhost", **no_cuda).stderr
    too_small = validated(*SUM, "--gpu-memory", "1M", **no_cuda).stderr
    assert "device cpu" in too_small and "CUDA was passed over: " in too_small


def test_weights_that_f16_loses_are_announced(validated, root, tmp_path):
    def is_announced(folder, *options):
        ask = ("run", "-m", folder, "--device", "vulkan", "--raw", "-p", "a", "-n", 1, *SMALL)
        return "to zero" in validated(*ask, "--draft", "none", *options).stderr

    model = Model(root / "models/tiny-v4")
    model.times(r"layers\.1\.ffn\.experts\.2\.w1\.scale", -30)
    faint = model.write(tmp_path)
    assert is_announced(faint)
    assert not is_announced(faint, "--exact") and not is_announced(root / "models/tiny-v4")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("lost", "Vulkan could not run the model: the device was lost"),
        ("no addresses", "lacks buffer addresses (bufferDeviceAddress)"),
        ("no memory", "the GPU is out of memory"),
        ("small", "the best choice is DeepSeek-V4-Flash"),
    ],
)
def test_a_drivers_fault_is_named(validated, fault, words):
    assert words in validated(*SUM, "--device", "vulkan", status=1, PRETEND=fault).stderr


@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        (("--device", "vulkan"), {"VK_DRIVER_FILES": os.devnull}, "no Vulkan driver is installed"),
        (("--device", "vulkan:9"), {}, "there is no Vulkan device number 9; the last is 0"),
        (("--device", "vulkan", "--gpu-memory", "1M"), {}, "the model does not fit"),
    ],
)
def test_what_cannot_run_is_refused(validated, arguments, variables, words):
    assert words in validated(*SUM, *arguments, status=1, **variables).stderr
