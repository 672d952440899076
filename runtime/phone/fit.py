"""Refuses a phone that the bundle or the runner was not built for."""

import re
from pathlib import Path

from runtime.system.errors import Refusal

SOC, ABI = "ro.soc.model", "ro.product.cpu.abi"  # Android's properties
MACHINES = {183: "arm64-v8a", 62: "x86_64"}  # by ELF's e_machine


def check_soc(compiled: str, found: str | None) -> None:
    if not found:
        raise Refusal(f"The phone has no {SOC}, as is usual before Android 12. Name its SoC with --soc_model.")
    if not re.fullmatch(rf"{re.escape(compiled)}(\D.*)?", found.upper()):  # SM8650-AB is a bin of the SM8650
        raise Refusal(
            f"The bundle was compiled for {compiled}, but the phone has {found}.\n"
            f"Export its quantized/ folder again with --soc_model {found}, or with -qmode 8da4w, which suits any chip."
        )


def runner_abi(runner: Path) -> str:
    if not runner.is_file():
        raise Refusal(f"There is no runner at {runner}. Build it as docs/library.md says, or name it with --runner.")
    with runner.open("rb") as file:
        header = file.read(20)
    machine = int.from_bytes(header[18:], "little")
    if not header.startswith(b"\x7fELF") or machine not in MACHINES:
        raise Refusal(f"{runner} is not a 64-bit Android program. Give --runner the halfbyte_runner that CMake built.")
    return MACHINES[machine]


def check_abi(built: str, found: str) -> None:
    if built != found:
        raise Refusal(f"The runner was built for {built}, but the phone is {found}. Build it as docs/library.md says.")
