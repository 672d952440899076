import subprocess

import pytest

from backends.qnn.host.process import QnnProcess
from runtime.qnn.sdk import library_folder
from runtime.system.errors import HalfbyteError, Refusal


@pytest.fixture(autouse=True)
def fresh_children(monkeypatch):
    monkeypatch.setattr("runtime.system.child.subprocess", subprocess)


def test_a_crash_in_the_child_is_a_clear_error():
    with QnnProcess() as process, pytest.raises(HalfbyteError, match=r"QNN library stopped \(Aborted\)"):
        process.call("os:abort")


def test_what_the_child_prints_stays_in_its_log(capfd):
    with QnnProcess() as process:
        process.call("os:write", 1, b"noise")
        assert process.output() == "noise"
    assert capfd.readouterr() == ("", "")


def test_a_users_own_sdk_wins(tmp_path, monkeypatch):
    wheel, own = library_folder(), tmp_path / "lib" / "x86_64-linux-clang"
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path))
    with pytest.raises(Refusal, match="QNN_SDK_ROOT is set"):
        library_folder()
    own.parent.mkdir()
    own.symlink_to(wheel)
    with QnnProcess() as process:
        assert process.call("os:getenv", "LD_LIBRARY_PATH").split(":")[0] == str(own)
