"""Turns our records, which are frozen dataclasses, into JSON values and back. pydantic checks each field's type."""

import json
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from runtime.system.errors import Refusal


@cache
def adapter(kind: Any) -> Any:
    from pydantic import TypeAdapter  # slow to import, and --help needs no record

    return TypeAdapter(kind)


def to_json(record: object) -> dict[str, Any]:
    return json.loads(json.dumps(asdict(record)))  # type: ignore[call-overload]


def from_json[R](kind: type[R], content: dict[str, Any], path: Path | str = "A record") -> R:
    """`path` is where the content was read, for the message."""
    from pydantic import ValidationError

    try:
        return adapter(kind).validate_python(content)  # type: ignore[arg-type]
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise Refusal(f"{path} is damaged, or Halfbyte did not write it ({key}: {first['msg']}).") from error
