"""Which options take effect. One that would do nothing is refused, and a record holds only those that did something."""

import json
from collections.abc import Mapping
from typing import Any

from export.recipe.modes import EFFORTS
from export.recipe.options import AUTOROUND, MIXED, OPTIONS, ROUNDING, Recipe
from runtime.source import public_name
from runtime.system.errors import Refusal
from runtime.system.privacy import last_name
from runtime.tokenizer.template_options import read_options

Idle = dict[str, str]  # options that would do nothing, and for each, why and what to do


def group(title: str) -> tuple[str, ...]:
    return tuple(option.name for option in OPTIONS.values() if option.metadata["group"] == title)


GRID_OPTIONS = ("group_size", "asymmetric", "head_bits", "embedding_bits", "embedding_group", *group(MIXED))
WEIGHT_OPTIONS = ("effort", "seed", "calibration_samples", *GRID_OPTIONS, *group(ROUNDING), *group(AUTOROUND))
DATA_OPTIONS = ("calibration_data", "calibration_prompt", "calibration_tasks", "calibration_limit")
SAMPLE_OPTIONS = (*DATA_OPTIONS, "calibration_seq_length")
TASK_OPTIONS = (
    "num_fewshot",
    "batch_size",
    "apply_chat_template",
    "system_instruction",
    "log_samples",
    "max_task_drop",
)
GOAL_OPTIONS = ("target_kl", "target_size")
FILE_OPTIONS = ("output_name", "kv_cache", "shards", "further_methods", "lookahead")
PROGRAM_OPTIONS = (*FILE_OPTIONS, "prefill_len", "verify")
PATH_OPTIONS = ("calibration_data", "include_path")


def has_static_ranges(recipe: Recipe) -> bool:
    backend = recipe.find_backend()
    return backend is not None and backend.static_ranges


def idle_anyway(recipe: Recipe) -> Idle:
    idle = Idle()
    if recipe.scheme.backend is None:
        why = f"{recipe.mode[0]} is a checkpoint that is compiled for no phone. Drop it, or use -qmode 16a4w."
        idle |= dict.fromkeys(("soc_model", "kv_bits", *FILE_OPTIONS), why)
    if not recipe.tasks:
        idle |= dict.fromkeys(TASK_OPTIONS, "No task is run. Drop it, or give --tasks.")
    if not recipe.calibration_tasks:
        idle["calibration_limit"] = "It counts a task's documents. Drop it, or give --calibration_tasks."
    if not recipe.tasks and not recipe.calibration_tasks:
        idle["include_path"] = "No task is named. Drop it, or give --tasks."
    return idle


def idle_in_solving(recipe: Recipe, fitted: bool) -> Idle:
    """`fitted` says whether any weight is fitted to calibration text."""
    idle, refined = idle_anyway(recipe), EFFORTS[recipe.effort].refined
    if recipe.solver != "autoround":
        idle |= dict.fromkeys(
            group(AUTOROUND), f"It is autoround's. Drop it, or use -qmode {recipe.mode[0]}-autoround."
        )
    if not fitted or not (refined or recipe.solver == "gptq"):
        why = f"Nothing is rounded with error compensation. Drop it, or use -qmode {recipe.mode[0]}-gptq."
        idle |= dict.fromkeys(group(ROUNDING), why)
    if not (fitted or refined or has_static_ranges(recipe)):
        idle |= dict.fromkeys(DATA_OPTIONS, "This recipe uses no data. Drop it, or use --effort quick.")
    return idle


def idle_in_reuse(recipe: Recipe) -> Idle:
    """For weights that are kept. Only static activation ranges still learn from data."""
    solved = (*WEIGHT_OPTIONS, *(() if has_static_ranges(recipe) else SAMPLE_OPTIONS))
    why = "These weights are already solved. Drop it, or start from the float model."
    return idle_anyway(recipe) | dict.fromkeys(solved, why)


def refuse_idle(recipe: Recipe, idle: Idle, already: Mapping[str, Any] | None = None) -> None:
    """`already` is the record of an earlier run. An option that only repeats it is no mistake."""
    given, already = publishable(recipe), already or {}
    for name, why in idle.items():
        asked = getattr(recipe, name) != getattr(Recipe, name) or (name in recipe.named and name in already)
        if asked and given[name] != already.get(name):
            flag = f"--no-{name}" if getattr(recipe, name) is False else f"--{name}"
            raise Refusal(f"{flag} would do nothing. {why}")


def publishable(recipe: Recipe) -> dict[str, Any]:
    """Every option as a JSON value, with no path of this machine and none of the user's text."""
    options = {name: getattr(recipe, name) for name in OPTIONS} | {
        "model": public_name(recipe.model),
        "output_dir": None,
    }
    options["reference"] = recipe.reference and public_name(recipe.reference)
    for name in ("calibration_prompt", "system_instruction"):
        options[name] = getattr(recipe, name) and f"({len(getattr(recipe, name))} characters)"
    options["chat_template_kwargs"] = sorted(read_options(recipe.chat_template_kwargs)) or None
    options |= {name: last_name(options[name]) for name in PATH_OPTIONS if options[name]}
    texts = [last_name(path) for path in recipe.text]
    options["text"] = texts[0] if len(texts) == 1 else texts or None
    return json.loads(json.dumps(options))


def in_effect(recipe: Recipe) -> dict[str, Any]:
    """The options for the record."""
    backend, unused = recipe.find_backend(), [] if recipe.lowers else list(PROGRAM_OPTIONS)
    if not (backend and backend.takes_soc):
        unused.append("soc_model")
    return {name: value for name, value in publishable(recipe).items() if name not in unused}


def with_solved(record: Mapping[str, Any], solved: Mapping[str, Any]) -> dict[str, Any]:
    """The record, with the options for the weights taken from that of the run which solved them."""
    own = {name: value for name, value in record.items() if name not in WEIGHT_OPTIONS}
    has_new_data = any(record[name] for name in DATA_OPTIONS)
    taken = WEIGHT_OPTIONS if has_new_data else (*WEIGHT_OPTIONS, *SAMPLE_OPTIONS)
    return own | {name: solved[name] for name in taken if name in solved}
