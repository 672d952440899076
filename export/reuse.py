"""Decides what of an already quantized model can be kept for this target."""

import json
from dataclasses import replace

from export.activations import cache_bits, quantize_activations
from export.alone import solve_tall
from export.calibration import gather
from export.mixed import spare_bytes
from export.plan import EMBEDDING, Plan, base_plan, weight_bytes
from export.quantize import calibrate, quantize
from export.recipe import WEIGHT_OPTIONS, Recipe
from export.solvers import SOLVERS
from export.userdata import Document
from export.work import Work
from runtime import activations
from runtime.errors import Refusal
from runtime.layers import grids_of, quantized_weights, weighted
from runtime.model import Model
from runtime.progress import note, stage
from runtime.weights import Grid


def obstacle(model: Model, recipe: Recipe) -> str | None:
    """Why the target cannot take these weights as they are."""
    target = recipe.target
    for name, weight in quantized_weights(model.decoder).items():
        if weight.order is not None:
            return f"{name} has scattered groups (desc_act), which no target can store"
        if not target:
            continue
        if not target.runs(weight.grid, name == EMBEDDING):
            return f"{name} is {weight.grid}, which {target.name} cannot run"
        if (weight.scales <= 0).any():
            return f"{name} has scales that are not positive, which {target.name} cannot run"
    return None


def needs_solving(model: Model, recipe: Recipe) -> bool:
    return not model.is_quantized or obstacle(model, recipe) is not None


def planned_grids(model: Model, recipe: Recipe) -> Plan:
    """What `prepare` will give, short of the layers that mixed precision promotes."""
    if needs_solving(model, recipe):
        plan = base_plan(model.decoder, recipe)
        if recipe.target_size:
            spare_bytes(weight_bytes(model.decoder, plan), recipe)
        return plan
    return {name: Grid(8) if grid.bits > 8 else grid for name, grid in grids_of(model.decoder).items()}


def check_nothing_is_ignored(model: Model, recipe: Recipe) -> None:
    """Options that shape the weights mean nothing when the weights are kept, unless they say what is so already."""
    made = model.history.get("recipe", {})
    asked = [name for name in WEIGHT_OPTIONS if getattr(recipe, name) != getattr(Recipe, name)]
    differing = [name for name in asked if json.dumps(getattr(recipe, name)) != json.dumps(made.get(name))]
    kinds = [(w.grid.bits, w.grid.floating) for w in quantized_weights(model.decoder.layers).values()]
    wanted = recipe.scheme.bits, recipe.scheme.floating
    if recipe.quantization_mode and wanted != min(kinds, default=wanted):
        differing.append("quantization_mode")
    if differing:
        raise Refusal(
            f"These weights are already solved, so --{differing[0]} would do nothing. Start from the float model."
        )


def prepare(model: Model, recipe: Recipe, documents: list[Document], probe: list[int], work: Work) -> Model:
    """The model, quantized for the recipe's target with the least work. It is changed in place."""
    if not model.is_quantized:
        return quantize(model, recipe, documents, probe, work)
    if reason := obstacle(model, recipe):
        note(f"{reason}, so the weights must be solved again. The check's KL is what that costs.")
        activations.clear(model.decoder)
        solved = quantize(model, recipe, documents, probe, work)
        return replace(solved, history=solved.history | {"solved_again": reason})
    check_nothing_is_ignored(model, recipe)
    if not (target := recipe.target):
        activations.clear(model.decoder)
        return model
    for layer in weighted(model.decoder).values():  # other tools leave the head and the embedding in float
        if layer.quantized is None:
            solve_tall(layer, layer.matrix, Grid(8), SOLVERS["rtn"])
    usable = (recipe.kv_bits,) if recipe.kv_bits else (8, 16) if recipe.soc.has_wide_matmul else (8,)
    if target.dynamic:
        quantize_activations(model, None, recipe)
    elif cache_bits(model) not in usable or documents:
        with stage("Activation ranges"):
            calibrate(model, lambda: gather(model, recipe, documents, 0), recipe, work)
    return model
