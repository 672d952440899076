import os
import subprocess
import sys
from pathlib import Path

import pytest

from runtime.qnn.sdk import library_folder

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="session")
def runner(tmp_path_factory):
    """The C++ runner, built for this machine against the wheel."""
    folder, cmake = tmp_path_factory.mktemp("runner"), [sys.executable, "-m", "cmake"]
    subprocess.run([*cmake, "-S", ROOT, "-B", folder, f"-DPython_EXECUTABLE={sys.executable}"], check=True)
    subprocess.run([*cmake, "--build", folder], check=True)
    return folder / "halfbyte_runner"


@pytest.fixture
def run(runner):
    """Returns the finished process. Lists of ids are joined as the runner takes them."""

    def start(*arguments):
        words = [",".join(map(str, word)) if isinstance(word, list) else str(word) for word in arguments]
        environment = os.environ | {"LD_LIBRARY_PATH": str(library_folder())}
        return subprocess.run([runner, *words], capture_output=True, text=True, errors="replace", env=environment)

    return start
