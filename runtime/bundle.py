"""The folder that an export makes."""

import hashlib
from pathlib import Path
from typing import Any

from runtime.records.manifest import File, Manifest
from runtime.records.migrations import manifest_from_1
from runtime.records.serialization import to_json
from runtime.records.verdict import judge
from runtime.records.versioned import FORMAT_VERSION, read_record
from runtime.system.errors import Refusal

MANIFEST = "manifest.json"
PHONE_PTE = "model.pte"
EMULATOR_PTE = "emulator.pte"
REPORT = "report.html"
QUANTIZED = "quantized"


def is_bundle(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and not (folder / "config.json").exists()


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def describe_file(path: Path) -> File:
    return File(path.stat().st_size, sha256(path))


def describe_files(folder: Path) -> dict[str, File]:
    """All but the manifest."""
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())
    return {name: describe_file(folder / name) for name in names if name != MANIFEST}


def manifest_json(manifest: Manifest) -> dict[str, Any]:
    """The content of `manifest.json`. A stage that did not run has no key."""
    content = to_json(manifest)
    for stage in ("check", "target", "verification", "failure"):
        if content[stage] is None:
            del content[stage]
    return {"format_version": FORMAT_VERSION, "verdict": to_json(judge(manifest)), **content}


def read_manifest(folder: Path) -> Manifest:
    return read_record(Manifest, folder / MANIFEST, [manifest_from_1])


def is_intact(folder: Path, manifest: Manifest, name: str) -> bool:
    listed = manifest.files.get(name)
    return listed is not None and (folder / name).is_file() and sha256(folder / name) == listed.sha256


def host_file(backend: str | None) -> str:
    """The name of the `.pte` that this machine runs."""
    return PHONE_PTE if backend == "xnnpack" else EMULATOR_PTE


def host_program(folder: Path, manifest: Manifest) -> tuple[Path, str]:
    """The bundle's `.pte` that this machine can run, and its backend."""
    name = host_file(manifest.target.backend if manifest.target else None)
    if manifest.target is None or name not in manifest.files:
        raise Refusal(
            f"{folder} has no {name}, which --no-verify, --eval-only and a failed export leave out.\n"
            f"Give {folder / QUANTIZED} instead, or pass that to export.llama as --model."
        )
    if not is_intact(folder, manifest, name):
        raise Refusal(f"{folder / name} is missing or is not the file that was exported. Copy it again.")
    return folder / name, manifest.target.backend
