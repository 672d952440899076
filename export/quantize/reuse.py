"""Decides what of an already quantized model can be kept for this target."""

from dataclasses import replace

from export.calibration.samples import gather
from export.calibration.user_data import Document
from export.quantize.activations import cache_bits, fit_biases, quantize_activations
from export.quantize.stages import calibrate, quantize
from export.recipe import idle_options
from export.recipe.modes import DEFAULT_SOLVER, SCHEMES, parse_mode, scheme_name
from export.recipe.options import Recipe
from export.solvers import SOLVERS
from export.weights.data_free import solve_tall
from export.weights.mixed_precision import spare_bytes
from export.weights.plan import EMBEDDING, Plan, base_plan, fitted_samples, weight_bytes
from export.workspace.steps import Work
from runtime.model import activations
from runtime.model.layers import grids_of, quantized_weights, weighted
from runtime.model.model import Model
from runtime.quantized.weights import Grid
from runtime.system.errors import Refusal
from runtime.system.progress import note, stage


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


def own_scheme(model: Model, backend: str | None) -> str:
    """A quantized model's scheme, or its like for the backend that was asked for."""
    history, decoder = model.history, model.decoder
    if history.scheme and backend in (None, SCHEMES[history.scheme].backend):
        return history.scheme
    if backend is None:
        # Format 1 does not store the scheme, but its activations show the backend. Another tool's weights go to QNN.
        weights_only = history.recipe and not activations.are_rounded(decoder)
        backend = None if weights_only else "xnnpack" if decoder.lm_head.dynamic else "qnn"
    return scheme_name(backend, *weight_kind(model))


def weight_kind(model: Model) -> tuple[int, bool]:
    """The bits that the model was solved for, and whether its codes are floats."""
    if model.history.mode:
        scheme = SCHEMES[parse_mode(model.history.mode)[0]]
        return scheme.bits, scheme.floating
    grids = [weight.grid for weight in quantized_weights(model.decoder.layers).values()]
    return min(((max(grid.bits, 4), grid.floating) for grid in grids), default=(8, False))


def resolve(recipe: Recipe, model: Model) -> Recipe:
    """The recipe, with what it leaves open taken from the model: its context and, if it is quantized, its scheme."""
    mode = recipe.quantization_mode
    if mode is None:
        mode = own_scheme(model, recipe.backend) if model.is_quantized else recipe.mode[0]
    return replace(recipe, quantization_mode=mode, max_seq_len=recipe.max_seq_len or model.decoder.context)


def check_nothing_is_ignored(model: Model, recipe: Recipe, grids: Plan) -> None:
    """Refuse an option that would do nothing, unless it says what is so already."""
    if recipe.reference and not model.is_quantized:
        raise Refusal("--model is the float model, so it is its own reference. Drop --reference.")
    if needs_solving(model, recipe):
        idle_options.refuse_idle(recipe, idle_options.idle_in_solving(recipe, fitted=fitted_samples(grids, recipe) > 0))
        return
    solver = parse_mode(model.history.mode)[1] if model.history.mode else DEFAULT_SOLVER
    other_solver = recipe.names_solver and recipe.solver != solver
    if other_solver or (recipe.scheme.bits, recipe.scheme.floating) != weight_kind(model):
        raise Refusal(
            f"These weights are already solved, so -qmode {recipe.quantization_mode} would do nothing. "
            f"Write -qmode {own_scheme(model, recipe.scheme.backend)}, or start from the float model."
        )
    idle_options.refuse_idle(recipe, idle_options.idle_in_reuse(recipe), model.history.recipe)


def prepare(model: Model, recipe: Recipe, documents: list[Document], probe: list[int], work: Work) -> Model:
    """The model, quantized for the recipe's target with the least work. It is changed in place."""
    if not model.is_quantized:
        return quantize(model, recipe, documents, probe, work)
    if reason := obstacle(model, recipe):
        note(f"{reason}, so the weights must be solved again. The check's KL is what that costs.")
        activations.clear(model.decoder)
        solved = quantize(model, recipe, documents, probe, work)
        return replace(solved, history=replace(solved.history, solved_again=reason))
    model = replace(model, history=replace(model.history, scheme=recipe.mode[0], missed_target=None))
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
    else:
        fit_biases(model)  # format 1 left that undone
    return model
