import subprocess
import sys
from pathlib import Path

import pytest

import native


@pytest.fixture(scope="session")
def runner(tmp_path_factory):
    """The C++ runner, built for this machine against the wheels. The library is beside it, with AddressSanitizer."""

    def build(folder):
        native.build(native.ROOT, folder, f"-DPython_EXECUTABLE={sys.executable}", *native.SANITIZED)

    with pytest.MonkeyPatch.context() as patch:
        leaks = Path(__file__).parent / "library" / "known_leaks.txt"
        patch.setenv("LSAN_OPTIONS", f'suppressions="{leaks}":print_suppressions=0')
        yield native.once(tmp_path_factory, "library", build) / "halfbyte_runner"


@pytest.fixture
def run(runner):
    """Returns the finished process. Lists of ids are joined as the runner takes them."""

    def start(*arguments):
        words = [",".join(map(str, word)) if isinstance(word, list) else str(word) for word in arguments]
        options = {"capture_output": True, "text": True, "errors": "replace", "stdin": subprocess.DEVNULL}
        return subprocess.run([runner, *words], env=native.environment(), **options)

    return start


@pytest.fixture(scope="session")
def chat_bundle(tmp_path_factory):
    """For XNNPACK, with a context of 192. Its answers are random bytes, of which few make characters."""
    return native.once(tmp_path_factory, "chat", native.write_bundle) / "out"


@pytest.fixture(scope="session")
def endless_bundle(tmp_path_factory):
    """The same, but each greedy token is one plain character, and none stops the answer."""
    return native.once(tmp_path_factory, "endless", lambda folder: native.write_bundle(folder, printable=True)) / "out"
