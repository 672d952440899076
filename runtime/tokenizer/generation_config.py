"""Reads a model's stop tokens, and how its makers would have it sampled."""

import math
from pathlib import Path
from typing import Any

from runtime.system.errors import Refusal
from runtime.system.files import read_json

GREATEST = {"temperature": math.inf, "top_k": 2**31 - 1, "top_p": 1, "repetition_penalty": math.inf}


def listed_stops(path: Path) -> list[int]:
    settings = read_json(path) if path.exists() else {}
    inner = settings.get("text_config")  # of a multimodal checkpoint
    listed = settings.get("eos_token_id", inner.get("eos_token_id") if isinstance(inner, dict) else None)
    stops = [stop for stop in (listed if isinstance(listed, list) else [listed]) if stop is not None]
    for stop in stops:
        if type(stop) is not int:
            raise Refusal(f"{path} must give eos_token_id as whole numbers, not {stop!r}.")
    return stops


def sampling_defaults(path: Path) -> dict[str, Any]:
    """The keys of a generation_config.json that take effect, and that the chat library follows."""
    settings = read_json(path) if path.exists() else {}
    samples = settings.get("do_sample") is True and settings.get("temperature") != 0
    keys = GREATEST if samples else ["repetition_penalty"]
    found = {key: settings[key] for key in keys if settings.get(key) is not None}
    if found.get("top_k") in (0, -1):  # both mean no limit
        found["top_k"] = 0
    for key, value in found.items():
        is_number = type(value) is int or (type(value) is float and key != "top_k" and math.isfinite(value))
        if not (is_number and (0 < value <= GREATEST[key] or (key, value) == ("top_k", 0))):
            raise Refusal(f"{path} gives {key} as {value!r}, which cannot be sampled with. Mend or remove that key.")
    return {"do_sample": True, **found} if samples else found
