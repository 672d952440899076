"""Fills in a recipe from the model that it is for, and refuses the options that would do nothing to that model."""

import sys
from dataclasses import replace

from backends.catalog import BACKENDS, DEFAULT_BACKEND, find_backend
from eval.data.documents import Document
from export.recipe import idle_options
from export.recipe.modes import DEFAULT_SOLVER, SCHEMES, parse_mode, scheme_name
from export.recipe.options import MAX_KL, Recipe
from runtime.checkpoint.digests import digest
from runtime.model import activations
from runtime.model.layers import quantized_weights
from runtime.model.model import Model
from runtime.system.errors import Refusal


def own_scheme(model: Model, backend: str | None) -> str:
    """A quantized model's scheme, or its like for the backend that was asked for."""
    stored = model.history.scheme
    if stored and backend in (None, SCHEMES[stored].backend):
        return stored
    return scheme_name(backend or implied_backend(model), *weight_kind(model))


def implied_backend(model: Model) -> str | None:
    """For a model that does not store its scheme: one that another tool quantized, or one of format 1."""
    if model.decoder.lm_head.dynamic:
        return next(name for name in BACKENDS if not find_backend(name).static_ranges)
    is_ours = bool(model.history.recipe)
    return None if is_ours and not activations.are_rounded(model.decoder) else DEFAULT_BACKEND


def weight_kind(model: Model) -> tuple[int, bool]:
    """The bits that the model was solved for, and whether its codes are floats."""
    if model.history.mode:
        scheme = SCHEMES[parse_mode(model.history.mode)[0]]
        return scheme.bits, scheme.floating
    grids = [weight.grid for weight in quantized_weights(model.decoder.layers).values()]
    return min(((max(grid.bits, 4), grid.floating) for grid in grids), default=(8, False))


def resolve(recipe: Recipe, model: Model) -> Recipe:
    """The recipe, with what it leaves open taken from the model: its context and, if it is quantized, its scheme.

    A limit that the model failed, and the languages that it was exported for, stand until the user gives others.
    """
    mode = recipe.quantization_mode
    if mode is None:
        mode = own_scheme(model, recipe.backend) if model.is_quantized else recipe.mode[0]
    max_kl = recipe.max_kl
    if max_kl is None:
        max_kl = MAX_KL if model.history.failed_limit is None else min(model.history.failed_limit, MAX_KL)
    max_kl = min(max_kl, sys.float_info.max)  # JSON has no infinity
    context = recipe.max_seq_len or model.decoder.context
    languages = recipe.languages or model.history.languages
    return replace(recipe, quantization_mode=mode, max_seq_len=context, max_kl=max_kl, languages=languages)


def check_nothing_is_ignored(
    model: Model, recipe: Recipe, documents: list[Document], keeps_weights: bool, fitted: bool
) -> None:
    """Refuse an option that would do nothing, unless it says what is so already."""
    if recipe.reference and not model.is_quantized:
        raise Refusal("--model is the float model, so it is its own reference. Drop --reference.")
    if not keeps_weights:
        idle_options.refuse_idle(recipe, idle_options.idle_in_solving(recipe, fitted))
        return
    solver = parse_mode(model.history.mode)[1] if model.history.mode else DEFAULT_SOLVER
    other_solver = recipe.names_solver and recipe.solver != solver
    if other_solver or (recipe.scheme.bits, recipe.scheme.floating) != weight_kind(model):
        raise Refusal(
            f"These weights are already solved, so -qmode {recipe.quantization_mode} would do nothing. "
            f"Write -qmode {own_scheme(model, recipe.scheme.backend)}, or start from the float model."
        )
    already, used = model.history.recipe, model.history.calibration
    if documents and used and used.documents_digest != digest(documents):  # the record has only their names
        already = {name: value for name, value in already.items() if name not in idle_options.DATA_OPTIONS}
    idle_options.refuse_idle(recipe, idle_options.idle_in_reuse(recipe), already)
