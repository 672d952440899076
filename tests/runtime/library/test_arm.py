"""The library, built for aarch64, under qemu. `make arm-wheels` downloads what it links against.

With HALFBYTE_ALL_ARM=1 every form runs on every processor. Without, each runs on one, in turn.
"""

import os
import re
import shutil
import subprocess

import pytest
import torch

import native
import tiny
from backends.xnnpack.engine import XnnpackEngine
from backends.xnnpack.target import XnnpackTarget

WHEELS = native.ROOT / "build" / "arm-wheels"
COMPILER, QEMU = "aarch64-linux-gnu-g++", shutil.which("qemu-execve-aarch64")
pytestmark = pytest.mark.skipif(
    not (WHEELS.exists() and shutil.which(COMPILER) and QEMU), reason="it needs qemu, a cross compiler and Arm's wheels"
)

CPUS = {"plain": "cortex-a53", "dotprod": "cortex-a76", "i8mm": "cortex-a710", "sme2": "max,sve128=on,sme512=on"}
GROUPS, CHANNELS, BYTES = (
    {"quantization_mode": "8da4w"},
    {"quantization_mode": "8da4w", "group_size": 0},
    {"quantization_mode": "8da8w"},
)
FORMS = {  # a recipe and a model
    "a ring": (GROUPS, {"family": "gemma3_text", **tiny.WINDOWED}),
    "biases": (CHANNELS | {"embedding_bits": 4}, {"attention_bias": True, "mlp_bias": True}),
    "convolutions": (BYTES, tiny.RECURRENT["lfm2"]),
    "delta nets": (CHANNELS, tiny.RECURRENT["qwen3.5"]),
    "odd sizes": (
        GROUPS,
        {"hidden_size": 63, "intermediate_size": 97, "num_attention_heads": 3, "num_key_value_heads": 1},
    ),
    "shared caches": (GROUPS | {"embedding_bits": 4, "embedding_group": 32}, tiny.GEMMA_4),
}
EVERY_PAIR = [(form, cpu) for form in FORMS for cpu in CPUS]
IN_TURN = [(form, list(CPUS)[at % len(CPUS)]) for at, form in enumerate(FORMS)]


@pytest.fixture(scope="module")
def on_arm(tmp_path_factory):
    """Gives the command that starts the runner on a processor."""
    target = "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", "-DCMAKE_BUILD_TYPE=None"
    compilers = f"-DCMAKE_CXX_COMPILER={COMPILER}", f"-DCMAKE_C_COMPILER={COMPILER.replace('g++', 'gcc')}"
    native.build(
        native.ROOT, folder := tmp_path_factory.mktemp("arm"), f"-DHALFBYTE_WHEELS={WHEELS}", *target, *compilers
    )
    return lambda cpu, *flags: [
        QEMU,
        "-L",
        "/usr/aarch64-linux-gnu",
        "-cpu",
        CPUS[cpu],
        *flags,
        folder / "halfbyte_runner",
    ]


def lowered(folder, recipe, model):
    quantized = tiny.quantized(tiny.write_checkpoint(folder / "float", **model), 256, effort="none", **recipe)
    XnnpackTarget().lower(quantized, folder, True)
    return folder / "model.pte"


def complete(command, path, prompt, count):
    words = [*command, path, "--ids", ",".join(map(str, prompt)), "--stop", "", "--max_new_tokens", str(count)]
    return subprocess.run(words, capture_output=True, text=True)


@pytest.mark.parametrize(("form", "cpu"), EVERY_PAIR if os.environ.get("HALFBYTE_ALL_ARM") else IN_TURN)
def test_arm_chooses_the_tokens_that_this_machine_finds_likeliest(on_arm, tmp_path, form, cpu):
    """Its kernels round otherwise, so a near tie may go either way. A random token would lose about 7 nats."""
    path, prompt = lowered(tmp_path, *FORMS[form]), tiny.random_tokens(150).tolist()
    tokens = tiny.runner_result(complete(on_arm(cpu), path, prompt, 40))["tokens"]
    logits = XnnpackEngine(path).feed(prompt + tokens[:-1])[-40:]
    shortfall = logits.amax(1) - logits[torch.arange(40), tokens]
    assert shortfall.mean() < 0.02 and shortfall.max() < 0.3


def kleidi_kernels(command, path):
    """Those of KleidiAI's matrix products that are called, which the loader shows as it binds each."""
    process = complete(command, path, range(5, 45), 3)
    assert process.returncode == 0, process.stderr[-2000:]
    return set(re.findall(r"kai_run_matmul_clamp_f32_(qai8\w+)", process.stderr))


@pytest.mark.parametrize(
    ("recipe", "weights"), [(GROUPS, "qsi4c32p"), (CHANNELS, "qsi4cxp"), (BYTES, "qsi8cxp")], ids=str
)
def test_linears_reach_kleidiai_and_only_a_scale_for_each_row_reaches_sme2(on_arm, tmp_path, recipe, weights):
    path = lowered(tmp_path, recipe, {"num_hidden_layers": 1})
    for cpu in ("dotprod", "i8mm", "sme2"):
        called = {name for name in kleidi_kernels(on_arm(cpu, "-E", "LD_DEBUG=bindings"), path) if weights in name}
        print(cpu, called)
        expected = "i8mm" if (cpu, recipe) == ("sme2", GROUPS) else cpu
        assert any(expected in name for name in called) and any("sme2" in name for name in called) == (
            expected == "sme2"
        )


def test_a_chat_with_text_drafts_and_dropped_turns_is_the_same_on_arm(on_arm, runner, tmp_path):
    """The echo model's tokens win by clear margins."""
    tiny.write_echo(tmp_path / "float")
    arguments = native.write_bundle(tmp_path), native.MESSAGES, "--max_new_tokens", 20
    arm, host = (native.native_chat(command, *arguments) for command in (on_arm("sme2"), [runner]))
    assert [(turn["prompt"], turn["text"]) for turn in arm] == [(turn["prompt"], turn["text"]) for turn in host]
