"""No phone runs these. A stand-in adb runs the host's runner, on the libraries that were pushed to it."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import tiny
from export import api
from runtime import deploy
from runtime.phone.adb import Adb
from runtime.qnn.sdk import library_folder

ARM = "libQnnHtp.so", "libQnnSystem.so", "libQnnHtpPrepare.so", "libQnnHtpV75Stub.so"
SKELETON = "libQnnHtpV75Skel.so"
OTHER_MODEL = Path(__file__).parents[2] / "fixtures" / "format-1" / "emulator.pte"


@pytest.fixture
def phone(echo_bundle, tmp_path, monkeypatch):
    """Puts the stand-in first on PATH. Returns a function that changes the phone, and gives the pushed folder."""
    folder = tmp_path / "phone"
    folder.mkdir()
    script = shlex.join([sys.executable, str(Path(__file__).with_name("standin_adb.py"))])
    (folder / "adb").write_text(f'#!/bin/sh\nexec {script} "$@"\n')
    (folder / "adb").chmod(0o755)
    (folder / "onnxruntime_qnn.libs").symlink_to(f"{library_folder()}.libs")  # the emulator's own C++ library
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("PHONE", str(folder))
    monkeypatch.chdir(tmp_path)

    def configure(soc="SM8650", abi="x86_64", serial="A1", program=echo_bundle / "emulator.pte"):
        properties = {"ro.soc.model": soc, "ro.product.cpu.abi": abi}
        settings = {"properties": properties, "serial": serial, "program": str(program)}
        (folder / "phone.json").write_text(json.dumps(settings))
        return folder / "halfbyte"

    configure()
    yield configure
    shutil.rmtree(folder)  # the HTP library is over 100 MB


@pytest.fixture(scope="module")
def sdk(tmp_path_factory):
    """The SDK's layout, with the emulator's libraries where the phone's would be."""
    folder = tmp_path_factory.mktemp("sdk")
    for path in (
        *(folder / "lib/aarch64-android" / name for name in ARM),
        folder / "lib/hexagon-v75/unsigned" / SKELETON,
    ):
        path.parent.mkdir(parents=True, exist_ok=True)
        real = library_folder() / path.name
        path.symlink_to(real) if real.exists() else path.touch()
    return folder


@pytest.fixture
def deployed(echo_bundle, runner, sdk, command):
    def run(*arguments, folder=echo_bundle):
        return command(deploy, folder, "--runner", runner, "--qnn-libs", sdk, "--max_new_tokens", 6, *arguments)

    return run


def archive(path, version=None, names=(*ARM, SKELETON)):
    """An Android archive of the emulator's libraries, or of files that only state `version`."""
    with zipfile.ZipFile(path, "w") as file:
        for name in names:
            real = library_folder() / name
            content = real.read_bytes() if real.exists() and not version else f"\0v{version}.250724175447\0"
            file.writestr(f"jni/arm64-v8a/{name}", content)
    return path


def test_a_bundle_is_pushed_run_and_compared(echo_bundle, phone, deployed):
    model, question = api.load(echo_bundle / "quantized"), 'It\'s $(touch ran) `touch ran`; touch ran\n"q"'
    prompt = model.tokenizer.encode_chat([{"role": "user", "content": question}])
    answer = tiny.echo(prompt, 6)
    assert tiny.margin(model.decoder, prompt, answer) > tiny.CLEAR_MARGIN
    status, report, _ = deployed("--chat", "--prompt", question, "--serial", "A1")
    assert status == 0 and report.startswith(model.tokenizer.decode(answer))
    assert "6 of 6 tokens" in report and report.count("tokens/s") == 2
    pushed = {path.name for path in phone().iterdir()}
    assert pushed - {*ARM, SKELETON} == {
        "model.pte",
        "tokenizer.json",
        "tokenizer_config.json",
        "halfbyte_runner",
        "libhalfbyte.so",
    }
    assert pushed >= {*ARM, SKELETON}
    assert not list(Path.cwd().rglob("ran"))


def test_every_word_reaches_the_shell_as_text(phone):
    words = ["a  b", "$(touch ran)", "it's; touch ran", "*", '"`touch ran`"']
    assert Adb().run(Adb().shell(["printf", "%s\n", *words])).splitlines() == words


def test_a_phone_that_answers_otherwise_fails_the_check(phone, deployed, tmp_path):
    phone(program=OTHER_MODEL)
    status, report, error = deployed("--prompt", "Hi", "--qnn-libs", archive(tmp_path / "qnn.aar"))
    assert status == 1 and "does not match the eager model" in error and "agreement" in report


def test_the_cause_of_a_failure_on_the_phone_is_shown(echo_bundle, phone, deployed):
    phone(program=echo_bundle / "model.pte")
    status, _, error = deployed()
    assert status == 1 and "Shared weights" in error


def test_a_dry_run_touches_no_phone_and_prints_commands_that_work(phone, deployed):
    folder = phone(serial=None)
    status, script, _ = deployed("--dry-run")
    assert status == 0 and not folder.exists() and "must print SM8650" in script
    phone()
    output = subprocess.run(["sh", "-ec", script], capture_output=True, text=True, check=True).stdout
    assert len(json.loads(output.splitlines()[-1])["tokens"]) == 6


def test_a_newer_archive_is_accepted(phone, deployed, tmp_path):
    status, script, _ = deployed("--dry-run", "--qnn-libs", archive(tmp_path / "qnn.aar", "2.100.0"))
    assert status == 0 and "unzip" in script and f"qnn-libs/jni/arm64-v8a/{SKELETON}" in script


def test_a_cpu_bundle_needs_no_soc_and_no_libraries(runner, phone, command, tmp_path):
    folder = tiny.write_echo_bundle(tmp_path, quantization_mode="8da8w")
    model = api.load(folder / "quantized")
    pushed = phone(soc="", program=folder / "model.pte")
    for text in ("Sixteen tokens.", tiny.ECHO_PROMPT):
        prompt = [*model.tokenizer.prefix, *model.tokenizer.encode(text)]
        answer = tiny.echo(prompt, 20)
        assert tiny.margin(model.decoder, prompt, answer) > tiny.CLEAR_MARGIN
        status, report, _ = command(deploy, folder, "--runner", runner, "--prompt", text, "--max_new_tokens", 20)
        assert status == 0 and report.startswith(model.tokenizer.decode(answer))
    assert not list(pushed.glob("*Qnn*"))


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"soc": "SM8550"}, ["--soc_model", "SM8650"], "compiled for SM8650, but the phone has SM8550"),
        ({"soc": ""}, [], "--soc_model"),
        ({"soc": "", "abi": "arm64-v8a"}, ["--soc_model", "sm8650"], "built for x86_64"),
        ({"soc": "SM8650-AB"}, ["--prompt", "x" * 160], "161 tokens"),
        ({"serial": None}, [], "no devices"),
        ({}, ["--serial", "B2"], "'B2' not found"),
        ({}, ["--runner", "absent"], "no runner"),
        ({}, ["--runner", __file__], "not a 64-bit Android program"),
        ({}, ["--qnn-libs", "."], "has no lib/aarch64-android/libQnnHtp.so"),
        ({}, ["--qnn-libs", __file__], "neither a folder nor an Android archive"),
        ({}, ["--qnn-libs", "old.aar"], "holds QNN 2.37.0"),
        ({}, ["--qnn-libs", "partial.aar"], SKELETON),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_pushed(phone, deployed, settings, arguments, message):
    archive("old.aar", "2.37.0")
    archive("partial.aar", "2.100.0", ARM)
    folder = phone(**settings)
    status, _, error = deployed(*arguments)
    assert status == 2 and message in error and len(error.splitlines()) <= 2 and not folder.exists()


def test_a_bundle_that_cannot_be_deployed_is_refused(echo_bundle, phone, deployed, command, tmp_path):
    copy = shutil.copytree(echo_bundle, tmp_path / "copy")
    (copy / "model.pte").write_bytes(b"cut short")
    assert "not the file that was exported" in deployed(folder=copy)[2]
    assert "not a bundle" in deployed(folder=copy / "quantized")[2]
    assert "needs --qnn-libs" in command(deploy, echo_bundle)[2]


def test_help_imports_no_heavy_library():
    arguments = [sys.executable, "-X", "importtime", "-m", "runtime.deploy", "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True, cwd=Path(deploy.__file__).parents[1])
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--qnn-libs" in done.stdout and "runtime.cli.terminal" in loaded and not {"torch", "numpy"} & loaded
