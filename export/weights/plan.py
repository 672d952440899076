"""Decides which grid each weight matrix goes on."""

from fnmatch import fnmatchcase

from export.recipe.modes import EFFORTS
from export.recipe.options import PIN, Recipe
from export.solvers import SOLVERS
from runtime.checkpoint.layout import stored_together
from runtime.model.decoder import Decoder
from runtime.model.layers import weighted
from runtime.quantized.weights import Grid
from runtime.system import ranks
from runtime.system.errors import Refusal

Plan = dict[str, Grid]
EMBEDDING, HEAD = "embed_tokens", "lm_head"


def target_grid(recipe: Recipe, bits: int, group_size: int | None) -> Grid:
    """The grid that the recipe's target really runs."""
    if target := recipe.target:
        return target.weight_grid(bits, group_size)
    return Grid(bits, group_size, symmetric=not recipe.asymmetric)


def pinned(decoder: Decoder, recipe: Recipe) -> Plan:
    """The layers that the user fixed. A later pin wins."""
    names = [name for name in weighted(decoder) if name != EMBEDDING]
    plan: Plan = {}
    for match in filter(None, map(PIN.fullmatch, recipe.pin)):
        pattern, bits, group = match.groups()
        found = [name for name in names if fnmatchcase(f".{name}", f"*.{pattern.removeprefix('model.')}")]
        if not found:
            raise Refusal(f"--pin {pattern} matches no layer. Names look like {names[0]} and {names[-1]}.")
        found = [member for name in found for member in stored_together(decoder.config, name)]
        plan |= dict.fromkeys(found, target_grid(recipe, int(bits), int(group) if group else None))
    return plan


def group_size(recipe: Recipe, inputs: int) -> int | None:
    """The size asked for. Failing that, the scheme's, for a layer whose inputs it divides."""
    if recipe.group_size is not None:
        return recipe.group_size or None
    usual = recipe.scheme.group_size
    return usual if usual and inputs % usual == 0 else None


def base_plan(decoder: Decoder, recipe: Recipe) -> Plan:
    layers = weighted(decoder)
    groups = {name: group_size(recipe, layer.shape[1]) for name, layer in layers.items()}
    plan = {name: target_grid(recipe, recipe.scheme.bits, group) for name, group in groups.items()}
    plan |= dict.fromkeys(layers, Grid(8, floating=True)) if recipe.scheme.floating else {}
    plan[EMBEDDING] = Grid(recipe.embedding_bits, recipe.embedding_group)
    plan[HEAD] = target_grid(recipe, recipe.head_bits or 8, groups[HEAD] if recipe.head_bits == 4 else None)
    plan |= pinned(decoder, recipe)
    for name, grid in plan.items():
        if (inputs := layers[name].shape[1]) % (grid.group_size or 1):
            raise Refusal(
                f"{name} has {inputs} inputs, which groups of {grid.group_size} do not divide. Try another size."
            )
    return plan


def rare_share(decoder: Decoder, recipe: Recipe) -> float:
    """How much of the head may drop to 4 bits. None of it does once the user has chosen its width, or a KL."""
    chosen = recipe.head_bits or recipe.target_kl or HEAD in pinned(decoder, recipe)
    return 0.0 if chosen or recipe.effort == "none" else recipe.scheme.rare_share


def fitted_samples(plan: Plan, recipe: Recipe) -> int:
    """How many samples the weights are fitted to. At 8 bits, rounding to nearest costs less than the activations do."""
    effort = EFFORTS[recipe.effort]
    fits = SOLVERS[recipe.solver].needs_data or (effort.refined and any(grid.bits < 8 for grid in plan.values()))
    count = (recipe.calibration_samples or effort.samples) if fits else 0
    if 0 < count < ranks.world():
        raise Refusal(f"Each of the {ranks.world()} ranks needs a sample. Raise --calibration_samples.")
    return count


def weight_bytes(decoder: Decoder, plan: Plan) -> float:
    return sum(plan[name].size(*layer.shape) for name, layer in weighted(decoder).items())


def bits_per_weight(decoder: Decoder, plan: Plan) -> float:
    """Over the decoder's blocks, scales included."""
    shapes = {name: layer.shape for name, layer in weighted(decoder).items() if name not in (EMBEDDING, HEAD)}
    total = sum(plan[name].size(*shape) for name, shape in shapes.items())
    return 8 * total / sum(rows * columns for rows, columns in shapes.values())
