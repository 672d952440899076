"""The folder that an export makes."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from backends.catalog import Backend, find_backend
from runtime.records.manifest import File, Manifest
from runtime.records.migrations import manifest_from_1
from runtime.records.program import Program
from runtime.records.scores import without_empty_later_keys
from runtime.records.serialization import from_json, to_json
from runtime.records.verdict import judge
from runtime.records.versioned import FORMAT_VERSION, read_current
from runtime.system.errors import Refusal

MANIFEST = "manifest.json"
REPORT = "report.html"
INDEX = "halfbyte.json"  # for the chat library
QUANTIZED = "quantized"
TASK_CASES = "task_cases.json"


def is_bundle(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and not (folder / "config.json").exists()


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def describe_file(path: Path) -> File:
    return File(path.stat().st_size, sha256(path))


def file_names(folder: Path) -> list[str]:
    """All but the manifest."""
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())
    return [name for name in names if name != MANIFEST]


def describe_files(folder: Path) -> dict[str, File]:
    return {name: describe_file(folder / name) for name in file_names(folder)}


def manifest_json(manifest: Manifest) -> dict[str, Any]:
    """The content of `manifest.json`. A stage that did not run has no key."""
    content = to_json(manifest)
    phone_text = content.pop("phone_text")
    if content["target"]:
        content["target"] |= phone_text or {}
    content["check"] = without_empty_later_keys(content["check"])
    for stage in ("check", "target", "verification", "failure", "max_task_drop"):
        if content[stage] is None:
            del content[stage]
    return {"format_version": FORMAT_VERSION, "verdict": to_json(judge(manifest)), **content}


def read_program(content: dict[str, Any], path: Path | str = MANIFEST) -> Program:
    """As the record of its own backend."""
    return from_json(find_backend(str(content.get("backend"))).program, content, path)


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    content = read_current(path, [manifest_from_1])
    if isinstance(target := content.get("target"), dict):
        phone_text = target if "tokenizer_file" in target else None  # only a program for ExecuTorch has one
        content |= {"target": read_program(target, path), "phone_text": phone_text}
    return from_json(Manifest, content, path)


def matches(path: Path, listed: File | None) -> bool:
    return listed is not None and path.is_file() and sha256(path) == listed.sha256


def is_intact(folder: Path, manifest: Manifest, name: str) -> bool:
    return matches(folder / name, manifest.files.get(name))


def require_intact(folder: Path, manifest: Manifest, names: Iterable[str]) -> None:
    for name in names:
        if not is_intact(folder, manifest, name):
            raise Refusal(f"{folder / name} is missing or is not the file that was exported. Copy it again.")


def checkpoint_files(manifest: Manifest) -> list[str]:
    return [name for name in manifest.files if name.startswith(f"{QUANTIZED}/")]


def host_program(folder: Path, manifest: Manifest) -> tuple[Path, Backend]:
    """The bundle's program that this machine can run, and its backend."""
    program = manifest.target
    if program is None or program.host_file not in manifest.files:
        name = program.host_file if program else "program"
        raise Refusal(
            f"{folder} has no {name}, which --no-verify, --eval-only and a failed export leave out.\n"
            f"Give {folder / QUANTIZED} instead, or pass that to export.llama as --model."
        )
    settings = [name for name in checkpoint_files(manifest) if not name.endswith(".safetensors")]  # the tokenizer's
    require_intact(folder, manifest, [program.host_file, *settings])
    return folder / program.host_file, find_backend(program.backend)
