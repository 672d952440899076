"""Reads users' text and JSON files, and says what is wrong with one that cannot be read."""

import json
from pathlib import Path
from typing import Any

from runtime.system.errors import Refusal

LFS_POINTER = "version https://git-lfs.github.com/spec/"


def starts_with(path: Path, magic: bytes) -> bool:
    """False for anything but a regular file: what is read from a pipe is gone."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(magic)) == magic


def refuse_lfs_pointer(path: Path) -> None:
    if starts_with(path, LFS_POINTER.encode()):
        raise Refusal(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")


def read_text(path: Path) -> str:
    try:
        refuse_lfs_pointer(path)
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise Refusal(f"{path} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from error
    if "\0" in text:
        raise Refusal(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise Refusal(f"{path} must hold a JSON object.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=1, default=str) + "\n", encoding="utf-8")
