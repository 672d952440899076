"""Decides what of an already quantized model can be kept for this target."""

from dataclasses import replace

from backends.target import Target
from eval.data.documents import Document
from export.calibration.samples import gather
from export.quantize.activations import quantize_activations, widen_steps
from export.quantize.stages import DYNAMIC_STAGE, STATIC_STAGE, calibrate
from export.quantize.trained_grids import CODES, with_trained_codes
from export.recipe.idle_options import GOAL_OPTIONS, WEIGHT_OPTIONS
from export.recipe.options import Recipe
from export.recipe.settings import QuantizeOptions
from export.solvers import SOLVERS
from export.weights.data_free import solve_tall
from export.weights.plan import EMBEDDING, LAYER_TABLE, Plan
from export.workspace.steps import Work
from runtime.checkpoint.record import Rounding
from runtime.model import activations
from runtime.model.layers import Embedding, grids_of, quantized_weights, weighted
from runtime.model.model import Model, fork
from runtime.quantized.weights import Grid
from runtime.system.marks import collective
from runtime.system.progress import note, stage


def obstacle(model: Model, target: Target | None) -> str | None:
    """Why the target cannot take this model's quantized weights as they are."""
    for name, weight in quantized_weights(model.decoder).items():
        if weight.order is not None:
            return f"{name} has scattered groups (desc_act), which no target can store"
        if not target:
            continue
        grid = weight.grid
        if not (target.runs_layer_table(grid) if name == LAYER_TABLE else target.runs(grid, name == EMBEDDING)):
            return f"{name} is {grid}, which {target.name} cannot run"
        if not grid.signed_scales and (weight.scales <= 0).any():
            return f"{name} has scales that are not positive, which {target.name} cannot run"
    return None


def adopt_trained_codes(model: Model, recipe: Recipe) -> Model:
    """Another tool's weights, in the form in which the target can keep their codes, if there is one.

    Float weights that lie on a grid count as quantized, unless the user asks for a solver or its options.
    """
    if model.history.mode or (found := model if model.is_quantized else with_trained_codes(model)) is None:
        return model
    backend = recipe.find_backend()
    target, decoder = backend.target(recipe.target_options) if backend else None, fork(found.decoder)
    for layer in weighted(decoder).values():
        if layer.quantized and target and not isinstance(layer, Embedding):
            layer.quantize(target.as_stored(layer.quantized))
    adopted = replace(found, decoder=decoder)
    if model.is_quantized:
        return model if obstacle(adopted, target) else adopted
    asked = [name for name in WEIGHT_OPTIONS if name in recipe.named or getattr(recipe, name) != getattr(Recipe, name)]
    chooses = asked or recipe.names_solver or recipe.scheme.bits != CODES.bits
    reason = "the options ask for that" if chooses else obstacle(adopted, target)
    outcome = f"are solved again, since {reason}" if reason else "keep their codes"
    note(f"These float weights lie on a 4-bit grid, as after quantization-aware training. They {outcome}.")
    return model if reason else adopted


def kept_grids(model: Model, target: Target | None = None) -> Plan:
    """What `keep_weights` will give."""
    for_floats = target.weight_grid(8, None) if target else Grid(8)
    return {name: for_floats if grid.bits > 8 else grid for name, grid in grids_of(model.decoder).items()}


@collective
def keep_weights(model: Model, options: QuantizeOptions, documents: list[Document], work: Work) -> Model:
    """The model, with its activations rounded as the target does, and a history that is still true."""
    history, before = replace(model.history, scheme=options.grids.scheme.name), Rounding.of(model.decoder)
    round_activations(model, options, documents, work)
    if Rounding.of(model.decoder) != before:
        stages = {name: kl for name, kl in history.stages.items() if name not in (STATIC_STAGE, DYNAMIC_STAGE)}
        history = replace(history, stages=stages)
    if history.missed_target and not options.goal:  # the user takes the model without it
        history = replace(history, missed_target=None, recipe=history.recipe | dict.fromkeys(GOAL_OPTIONS))
    return replace(model, history=history)


@collective
def round_activations(model: Model, options: QuantizeOptions, documents: list[Document], work: Work) -> None:
    """Static ranges are kept, where they still hold."""
    target, decoder, seed = options.target, model.decoder, options.solver.seed
    if target is None:
        activations.clear(decoder)
        return
    for layer in weighted(decoder).values():  # other tools leave the head and the embedding in float
        if layer.quantized is None:
            solve_tall(layer, layer.matrix, target.weight_grid(8, None), SOLVERS["rtn"])
    if target.static is None:
        if not (target.rounds_per_token and decoder.lm_head.dynamic):  # else it rounds as when it was checked
            quantize_activations(model, None, target)
    elif documents or activations.cache_bits(decoder) not in target.static.cache_widths:
        if not documents and (used := model.history.calibration) and used.documents_digest:
            note("The activation ranges are measured again, without your calibration data. Give it again to use it.")
        with stage("Activation ranges"):
            work = work.part("activations", target, options.calibration, documents)
            calibrate(model, lambda: gather(model, options.calibration, documents, 0), target, seed, work)
    else:
        widen_steps(model, target)  # earlier formats left some of that undone
