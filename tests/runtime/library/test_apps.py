"""The installed library, from a C program and from Kotlin on this machine's JVM."""

import shutil
import subprocess
from pathlib import Path

import pytest

import native

APP = Path(__file__).with_name("app")


@pytest.fixture(scope="module")
def prefix(runner, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    subprocess.run([*native.CMAKE, "--install", runner.parent, "--prefix", folder], check=True)
    return folder


@pytest.fixture(scope="module")
def app(prefix, tmp_path_factory):
    native.build(APP, folder := tmp_path_factory.mktemp("app"), f"-DCMAKE_PREFIX_PATH={prefix}", *native.SANITIZED)
    return folder / "app"


@pytest.mark.parametrize("scene", ["cancel", "reset", "errors", "memory"])
def test_the_c_interface(app, endless_bundle, scene):
    process = subprocess.run([app, endless_bundle, scene], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (0, "passed\n"), process.stderr


def test_the_library_loads_no_python(prefix):
    loaded = subprocess.run(["ldd", prefix / "bin" / "halfbyte_runner"], capture_output=True, text=True).stdout
    assert "libhalfbyte.so" in loaded and "libpython" not in loaded and "not found" not in loaded


@pytest.mark.skipif(not shutil.which("kotlinc"), reason="it needs kotlinc")
def test_kotlin_holds_the_chat_of_python(prefix, chat_bundle, endless_bundle, tmp_path):
    sources, jar = [prefix / "share" / "halfbyte" / "Chat.kt", APP / "App.kt"], tmp_path / "app.jar"
    subprocess.run(
        ["kotlinc", "-J-XX:TieredStopAtLevel=1", "-Werror", *sources, "-include-runtime", "-d", jar], check=True
    )
    sanitizer = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    # The JVM handles its own segmentation faults, and frees little at its exit.
    variables = native.environment(
        LD_PRELOAD=f"{sanitizer} libstdc++.so.6", ASAN_OPTIONS="handle_segv=0:detect_leaks=0"
    )
    java = ["java", "-Xcheck:jni", f"-Djava.library.path={next(prefix.glob('lib*'))}", "-jar", jar]
    lines = "\n".join(native.MESSAGES).encode()
    process = subprocess.run(
        [*java, chat_bundle, "Hm", "20", endless_bundle], input=lines, capture_output=True, env=variables
    )
    turns = native.python_chat(chat_bundle, native.MESSAGES, 20, "Hm")
    expected = [f"{turn['dropped_turns']}:{turn['text'].encode().hex()}" for turn in turns]
    assert (process.returncode, process.stdout.decode().splitlines()) == (0, expected), process.stderr.decode()
