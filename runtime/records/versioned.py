"""Reads one of our own JSON files, of any format up to today's, and brings it up to today's."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from runtime.system.errors import Refusal
from runtime.system.files import read_json

FORMAT_VERSION = 3

Migration = Callable[[dict[str, Any]], dict[str, Any]]


def read_current(path: Path, migrations: Sequence[Migration]) -> dict[str, Any]:
    """`migrations[0]` takes format 1 to format 2, and so on. Format 3 only added keys, so it needs none."""
    content = read_json(path)
    version = content.get("format_version")
    if type(version) is not int or version < 1:
        raise Refusal(f"{path} has no format_version, so Halfbyte did not write it.")
    if version > FORMAT_VERSION:
        raise Refusal(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade Halfbyte."
        )
    try:
        for migrate in migrations[version - 1 :]:
            content = migrate(content)
    except (KeyError, TypeError, AttributeError) as error:
        raise Refusal(f"{path} is damaged, or Halfbyte did not write it ({error!r}).") from error
    return content
