"""Finds the QNN libraries that a phone needs, in Qualcomm's SDK or in its Android archive."""

import re
import zipfile
from pathlib import Path

from runtime.phone.libraries import Libraries
from runtime.qnn.sdk import HTP_LIBRARY
from runtime.system.errors import Refusal

BUILD_ID = re.compile(rb"v(\d+\.\d+\.\d+)\.\d{6}")  # a library holds its own, such as v2.53.0.261127142438


def find_libraries(source: Path, htp: int, oldest: str) -> Libraries:
    """A context binary loads only in a runtime at least as new as its compiler, which `oldest` names."""
    remedy = f"Give --qnn-libs the folder of QNN SDK {oldest} or newer, or its qnn-runtime .aar."
    root: Path | zipfile.Path
    if source.is_dir():
        root, arm, hexagon = source, "lib/aarch64-android", f"lib/hexagon-v{htp}/unsigned"
    elif zipfile.is_zipfile(source):
        root, arm, hexagon = zipfile.Path(source), "jni/arm64-v8a", "jni/arm64-v8a"
    else:
        raise Refusal(f"{source} is neither a folder nor an Android archive.\n{remedy}")
    names = HTP_LIBRARY, "libQnnSystem.so", "libQnnHtpPrepare.so", f"libQnnHtpV{htp}Stub.so"
    members = (*(f"{arm}/{name}" for name in names), f"{hexagon}/libQnnHtpV{htp}Skel.so")
    for member in members:
        if not (root / member).exists():
            raise Refusal(f"{source} has no {member}.\n{remedy}")
    build = BUILD_ID.search((root / members[0]).read_bytes())
    if not build:
        raise Refusal(f"{members[0]} in {source} does not state its version.\n{remedy}")
    if numbers(found := build[1].decode()) < numbers(oldest):
        raise Refusal(f"{source} holds QNN {found}, which cannot load a file that {oldest} compiled.\n{remedy}")
    return Libraries(source, members)


def numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]
