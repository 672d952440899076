import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="session")
def runner(tmp_path_factory):
    """The C++ runner, built for this machine against the wheel."""
    folder, cmake = tmp_path_factory.mktemp("runner"), [sys.executable, "-m", "cmake"]
    subprocess.run([*cmake, "-S", ROOT, "-B", folder, f"-DPython_EXECUTABLE={sys.executable}"], check=True)
    subprocess.run([*cmake, "--build", folder], check=True)
    return folder / "halfbyte_runner"
