"""Splits a recipe for several chips into one for each program."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from backends.catalog import CPU, CPU_BACKEND
from export.recipe import idle_options
from export.recipe.modes import EFFORTS, scheme_name
from export.recipe.options import Recipe

NPU_OPTIONS = ("soc_model", "kv_bits", "kv_cache", "shards", "further_methods", "lookahead", "prefill_len")


def without(recipe: Recipe, names: Iterable[str], **changes: Any) -> Recipe:
    defaults = {name: getattr(Recipe, name) for name in names}
    return replace(recipe, **defaults | changes, named=recipe.named - defaults.keys())


def programs_for(recipe: Recipe) -> dict[str, list[str]]:
    """By each program's name, the chips that share it. The newest is first, since it has every feature to solve for."""
    backend, sharing = recipe.find_backend(), dict[tuple[int, ...], dict[str, None]]()
    assert backend
    for chip in (backend.chip(name) for name in recipe.chips if name != CPU):
        sharing.setdefault(chip.hardware, {})[chip.model] = None
    groups = [list(sharing[hardware]) for hardware in sorted(sharing, reverse=True)]
    return {chips[0]: chips for chips in groups} | ({CPU: [CPU]} if CPU in recipe.chips else {})


def for_cpu(recipe: Recipe, is_quantized: bool) -> Recipe:
    """The same bits, solver and effort, on the CPU's own grid. With no static ranges, only a solver reads data."""
    mode = recipe.quantization_mode and scheme_name(CPU_BACKEND, recipe.scheme.bits)
    if recipe.names_solver:
        mode = f"{mode}-{recipe.solver}"
    reads_data = not is_quantized and (EFFORTS[recipe.effort].refined or recipe.solver in ("gptq", "autoround"))
    idle = NPU_OPTIONS if reads_data else (*NPU_OPTIONS, *idle_options.SAMPLE_OPTIONS)
    return without(recipe, idle, quantization_mode=mode, backend=CPU_BACKEND)


def for_solved(recipe: Recipe, keeps_ranges: bool) -> Recipe:
    """For the checkpoint that the first chip's export made. Calibration data would have its ranges measured again."""
    done = ("chat_template_kwargs", "log_samples", *(idle_options.DATA_OPTIONS if keeps_ranges else ()))
    return without(recipe, done if recipe.tasks or not keeps_ranges else (*done, "include_path"))
