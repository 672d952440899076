"""Remembers where this user's float models are. A checkpoint may be published, so it cannot hold such a path."""

import os
from contextlib import suppress
from pathlib import Path

from runtime.records.history import Origin
from runtime.source import Adapted, Source, from_json, paths, to_json
from runtime.system.errors import Refusal
from runtime.system.files import read_json, write_json


def note_file(origin: Origin) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return cache / "halfbyte" / "sources" / Path(f"{origin.weights_digest}.json").name


def remember(origin: Origin, source: Source) -> None:
    """It only saves typing --reference, so a cache that cannot be written does no harm."""
    if origin.weights_digest and (paths(source) or isinstance(source, Adapted)):
        with suppress(OSError):
            note_file(origin).parent.mkdir(parents=True, exist_ok=True)
            write_json(note_file(origin), {"source": to_json(source)})


def recall(origin: Origin) -> Source | None:
    """Where it was last seen. Something else may be there now."""
    with suppress(Refusal):
        return from_json(read_json(note_file(origin)).get("source"))
    return None
