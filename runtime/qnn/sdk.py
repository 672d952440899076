"""Finds Qualcomm's libraries: the user's own SDK, or else those in the onnxruntime-qnn wheel."""

import os
from importlib.util import find_spec
from pathlib import Path

from runtime.system.errors import Refusal

HTP_LIBRARY = "libQnnHtp.so"


def library_folder() -> Path:
    if root := os.environ.get("QNN_SDK_ROOT"):
        folder = Path(root).expanduser().resolve() / "lib" / "x86_64-linux-clang"
        if not (folder / HTP_LIBRARY).exists():
            raise Refusal(f"QNN_SDK_ROOT is set, but {folder / HTP_LIBRARY} does not exist. Correct it, or unset it.")
        return folder
    wheel = find_spec("onnxruntime_qnn")
    if not (wheel and wheel.origin and find_spec("executorch")):
        raise Refusal(
            "QNN needs x86-64 Linux, with the executorch and onnxruntime-qnn packages.\n"
            "Quantize here with --eval-only and pass OUT/quantized as --model on such a machine, or use -qmode 8da4w."
        )
    return Path(wheel.origin).parent
