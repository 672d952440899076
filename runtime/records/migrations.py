"""Brings the JSON of earlier formats up to today's. A fact that a format lacks is left out, and so reads as unknown.

Format 1 named the source by its absolute path. That stays a place to look for it, and is never written again.
"""

from pathlib import PureWindowsPath
from typing import Any

from runtime.records.scores import Against
from runtime.system.privacy import last_name, printable, without_folders

Json = dict[str, Any]

PATH_OPTIONS = ("model", "output_dir", "calibration_data", "include_path", "text")  # or a literal prompt
NO_FLOAT_MODEL = "these weights with float activations"  # how format 1 named that reference


def source_name(stored: str | Json | None) -> str:
    """Format 1 has a hub id, a path, or the three paths of Meta's format."""
    name = stored["checkpoint"] if isinstance(stored, dict) else stored or "unknown"
    return last_name(name) if PureWindowsPath(name).anchor else printable(name)


def without_paths(recipe: Json) -> Json:
    return {name: value for name, value in recipe.items() if name not in PATH_OPTIONS}


def history_from_1(history: Json, origin: str | Json | None) -> Json:
    transforms = history.get("transforms", [])
    skipped = [step for step in transforms if step.startswith("skipped")]
    solved_from_float = "recipe" in history and "solved_again" not in history
    return history | {
        "origin": {"name": source_name(origin), "is_float": True if solved_from_float else None},
        "recipe": without_paths(history.get("recipe", {})),
        "transforms": [step for step in transforms if step not in skipped],
        "skipped_transforms": skipped,
    }


def checkpoint_from_1(record: Json) -> Json:
    return record | {"history": history_from_1(record["history"], record["origin"]), "old_location": record["origin"]}


def manifest_from_1(manifest: Json) -> Json:
    history, check = history_from_1(manifest["solved"], None), manifest.get("check")
    if check:
        known = Against.FLOAT if history["origin"]["is_float"] else Against.UNKNOWN
        against = Against.UNROUNDED if check["reference"].startswith(NO_FLOAT_MODEL) else known
        check = check | {"against": against, "reference": source_name(check["reference"])}
    failure = manifest.get("failure")
    return manifest | {
        "source": source_name(manifest["source"]),
        "recipe": without_paths(manifest["recipe"]),
        "max_kl": manifest["recipe"]["max_kl"],
        "solved": history,
        "check": check,
        "failure": failure and without_folders(failure),
    }
