"""The folder that an export makes."""

import hashlib
from pathlib import Path
from typing import Any

from runtime.errors import Refusal
from runtime.files import read_versioned, write_json

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
PHONE_PTE = "model.pte"
EMULATOR_PTE = "emulator.pte"
REPORT = "report.html"
QUANTIZED = "quantized"


def is_bundle(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and not (folder / "config.json").exists()


def files_in(folder: Path) -> list[str]:
    """All but the manifest."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())
    return sorted(name for name in names if name != MANIFEST)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_manifest(folder: Path, content: dict[str, Any]) -> dict[str, Any]:
    """Seal a finished folder: the manifest lists every other file in it."""
    files = {
        name: {"bytes": (folder / name).stat().st_size, "sha256": sha256(folder / name)} for name in files_in(folder)
    }
    manifest = {"format_version": FORMAT_VERSION, **content, "files": files}
    write_json(folder / MANIFEST, manifest)
    return manifest


def read_manifest(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / MANIFEST, FORMAT_VERSION)


def is_intact(folder: Path, manifest: dict[str, Any], name: str) -> bool:
    listed = manifest.get("files", {}).get(name)
    return listed is not None and (folder / name).is_file() and sha256(folder / name) == listed["sha256"]


def host_file(backend: str | None) -> str:
    """The name of the `.pte` that this machine runs."""
    return PHONE_PTE if backend == "xnnpack" else EMULATOR_PTE


def host_program(folder: Path) -> Path:
    """The bundle's `.pte` that this machine can run."""
    manifest = read_manifest(folder)
    if (name := host_file(manifest.get("target", {}).get("backend"))) not in manifest["files"]:
        raise Refusal(
            f"{folder} has no {name}, which --no-verify and --eval-only leave out.\n"
            f"Give {folder / QUANTIZED} instead, or pass that to export.llama as --model."
        )
    if not is_intact(folder, manifest, name):
        raise Refusal(f"{folder / name} is missing or is not the file that was exported. Copy it again.")
    return folder / name
