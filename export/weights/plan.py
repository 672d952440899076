"""Decides which grid each weight matrix goes on."""

import math
from fnmatch import fnmatchcase

import torch

from backends.target import Target
from export.recipe.options import PIN
from export.recipe.settings import GridOptions, QuantizeOptions
from export.solvers import SOLVERS
from runtime.checkpoint.layout import stored_together
from runtime.model.decoder import Decoder
from runtime.model.layers import SLAB, slabs, weighted
from runtime.quantized.weights import Grid
from runtime.system.errors import Refusal

Plan = dict[str, Grid]
EMBEDDING, HEAD = "embed_tokens", "lm_head"
LAYER_TABLE, LAYER_PROJECTION = "layer_inputs.table", "layer_inputs.projection"
TABLE_GROUP = 64  # columns of the per-layer table that share a scale, at most


def target_grid(options: GridOptions, bits: int, group_size: int | None) -> Grid:
    """The grid that the target really runs."""
    if target := options.target:
        return target.weight_grid(bits, group_size)
    return Grid(bits, group_size, symmetric=not options.asymmetric)


def pinned(decoder: Decoder, options: GridOptions) -> Plan:
    """The layers that the user fixed. A later pin wins."""
    names = [name for name in weighted(decoder) if name not in (EMBEDDING, LAYER_TABLE)]
    plan: Plan = {}
    for match in filter(None, map(PIN.fullmatch, options.pin)):
        pattern, bits, group = match.groups()
        found = [name for name in names if fnmatchcase(f".{name}", f"*.{pattern.removeprefix('model.')}")]
        if not found:
            raise Refusal(f"--pin {pattern} matches no layer. Names look like {names[0]} and {names[-1]}.")
        found = [member for name in found for member in stored_together(decoder.config, name)]
        plan |= dict.fromkeys(found, target_grid(options, int(bits), int(group) if group else None))
    return plan


def group_size(options: GridOptions, inputs: int) -> int | None:
    """The size asked for. Failing that, the scheme's, for a layer whose inputs it divides."""
    if options.group_size is not None:
        return options.group_size or None
    usual = options.scheme.group_size
    return usual if usual and inputs % usual == 0 else None


def base_plan(decoder: Decoder, options: GridOptions) -> Plan:
    layers = weighted(decoder)
    groups = {name: group_size(options, layer.shape[1]) for name, layer in layers.items()}
    plan = {name: target_grid(options, options.scheme.bits, group) for name, group in groups.items()}
    delicate = decoder.delicate_layers
    plan |= {name: target_grid(options, 8, None) for name, layer in layers.items() if layer in delicate}
    plan |= dict.fromkeys(layers, Grid(8, floating=True)) if options.scheme.floating else {}
    embedding_grid = options.target.embedding_grid if options.target else Grid
    plan[EMBEDDING] = embedding_grid(options.embedding_bits, options.embedding_group)
    if width := decoder.config.layer_input_width:  # every backend looks this table up on the CPU
        table_grid = options.target.layer_table_grid if options.target else Grid
        plan[LAYER_TABLE] = table_grid(options.scheme.bits, math.gcd(width, TABLE_GROUP))
        plan[LAYER_PROJECTION] = target_grid(options, 8, None)
    plan[HEAD] = target_grid(options, options.head_bits or 8, groups[HEAD] if options.head_bits == 4 else None)
    if options.target and not options.head_bits:
        plan[HEAD] = options.target.head_grid(options.scheme.bits, decoder.config.dim)
    pins = pinned(decoder, options)
    plan |= pins
    if can_tie(decoder, options.target):  # one grid for both, unless the user chose one for each
        if options.embedding_bits == 8:
            plan[EMBEDDING] = plan[HEAD]
        elif not (options.head_bits or HEAD in pins):
            plan[HEAD] = plan[EMBEDDING]
    if options.target and options.group_size == 0 and target_grid(options, options.scheme.bits, None).group_size:
        raise Refusal(f"{options.target.name} has no grid with one scale for each channel. Drop -G 0.")
    for name, grid in plan.items():
        if (inputs := layers[name].shape[1]) % (grid.group_size or 1):
            raise Refusal(
                f"{name} has {inputs} inputs, which groups of {grid.group_size} do not divide. Try another size."
            )
    return plan


def can_tie(decoder: Decoder, target: Target | None) -> bool:
    """Whether the target could store the head and the embedding once. A config may call them tied when they differ."""
    if not (target and target.ties_head and decoder.config.tied):
        return False
    head, table = decoder.lm_head, decoder.embed_tokens
    return all(torch.equal(head.matrix(rows), table.matrix(rows)) for rows in slabs(head.shape, SLAB["cpu"]))


def keeps_tie(decoder: Decoder, plan: Plan, target: Target | None) -> bool:
    return plan[HEAD] == plan[EMBEDDING] and can_tie(decoder, target)


def rare_share(decoder: Decoder, options: QuantizeOptions) -> float:
    """How much of the head may drop to 4 bits. None of it does once the user has chosen its width, or a KL."""
    grids, goal = options.grids, options.goal
    chosen = grids.head_bits or (goal and goal.kl) or HEAD in pinned(decoder, grids)
    return grids.scheme.rare_share if options.solver.effort.refined and not chosen else 0.0


def fitted_samples(plan: Plan, options: QuantizeOptions) -> int:
    """How many samples the weights are fitted to. At 8 bits, rounding to nearest costs less than the activations do."""
    solver, effort = SOLVERS[options.solver.name], options.solver.effort
    fits = solver.needs_data or (effort.refined and any(grid.bits < 8 for grid in plan.values()))
    return (options.calibration.samples or effort.samples) if fits else 0


def fisher_samples(options: QuantizeOptions) -> int:
    """The most of those that the Fisher information is measured on. Mixed precision needs it at `quick` too."""
    effort = options.solver.effort
    return effort.gradient_samples or (effort.samples if options.goal else 0)


def weight_bytes(decoder: Decoder, plan: Plan) -> float:
    return sum(plan[name].size(*layer.shape) for name, layer in weighted(decoder).items())


def bits_per_weight(decoder: Decoder, plan: Plan) -> float:
    """Over the decoder's blocks, scales included."""
    shapes = {name: layer.shape for name, layer in weighted(decoder).items() if name.startswith("layers.")}
    total = sum(plan[name].size(*shape) for name, shape in shapes.items())
    return 8 * total / sum(rows * columns for rows, columns in shapes.values())
