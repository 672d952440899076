"""Opens all that an export needs, and refuses whatever would fail later, before any weight is solved."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from eval.tasks import TaskRun
from eval.text import check_readable, windows
from export import budget
from export.calibration.samples import user_documents
from export.calibration.user_data import Document
from export.checks.quality import describe_text
from export.checks.rehearsal import rehearse
from export.quantize.reuse import check_nothing_is_ignored, needs_solving, planned_grids, resolve
from export.recipe.options import Recipe
from export.workspace import destination
from runtime import bundle
from runtime.checkpoint.load import open_checkpoint
from runtime.checkpoint.origin import load_origin, load_reference
from runtime.model.layers import place
from runtime.model.model import Model, check_context, for_export
from runtime.records.scores import Text
from runtime.source import canonical, paths
from runtime.system.errors import Refusal


@dataclass(frozen=True)
class Job:
    recipe: Recipe  # with its scheme and context filled in
    model: Model  # the job's own copy, on its device
    documents: list[Document]  # the user's, to calibrate on
    text: Text  # to check on
    windows: list[list[int]]  # of that text
    tasks: TaskRun
    estimate: budget.Budget


def output_folder(recipe: Recipe) -> Path:
    if recipe.output_dir:
        return Path(recipe.output_dir).expanduser().resolve()
    source = Path(str(canonical(recipe.model))).resolve()
    source = source.parent if source.name == bundle.QUANTIZED else source
    name = source.stem if source.is_file() else source.name
    name = name if bundle.is_bundle(source) else f"{name}-{'-'.join(recipe.mode)}"
    return destination.unused(Path(name).resolve())


def input_paths(model: Model) -> list[Path]:
    sources = [model.source, *model.origin_places]
    return [path for source in sources if source for path in paths(source)]


def check_output(folder: Path, recipe: Recipe, model: Model | None) -> None:
    sources = [recipe.reference, None if model else recipe.model]
    inputs = [path for source in sources if source for path in paths(source)]
    destination.check_apart(folder, [*inputs, *(input_paths(model) if model else ())])
    destination.check_replaceable(folder)


def open_model(recipe: Recipe) -> Model:
    """What the small files can show is tried before the weights are fetched."""
    opened = open_checkpoint(recipe.model)
    check_context(opened.config, recipe.max_seq_len or opened.context)
    opened.tokenizer.check_template()
    return opened.load()


def preflight(recipe: Recipe, model: Model | None, device: torch.device, scratch: Path) -> Job:
    """`model` is one in memory, to take in place of the recipe's. `scratch` is where the work will be kept."""
    documents = user_documents(recipe)
    if recipe.text:
        check_readable(Path(recipe.text))
    tasks = TaskRun(recipe.tasks, recipe.include_path, recipe.limit, recipe.num_fewshot, recipe.batch_size)
    if tasks.names:
        tasks.load()

    if model is None:
        model = open_model(recipe)
    else:
        model.tokenizer.check_template()
    recipe = resolve(recipe, model)
    model = for_export(model, recipe.max_seq_len or model.decoder.context)
    place(model.decoder, device)
    grids = planned_grids(model, recipe)
    check_nothing_is_ignored(model, recipe, grids)
    if recipe.reference:
        load_reference(model, recipe.reference)
        model = replace(model, origin_places=(canonical(recipe.reference), *model.origin_places))
    if recipe.save_format == "fake" and load_origin(model) is None:
        raise Refusal("--save-format fake keeps the float weights, and they were not found. Give --reference.")

    text = recipe.text and Path(recipe.text)
    cut = windows(model.tokenizer, text, model.decoder.context, None if tasks.names else recipe.limit)
    estimate = budget.estimate(model.decoder, grids, recipe, needs_solving(model, recipe))
    budget.require(estimate, device, scratch)
    sizes_by_compiling = recipe.target_size and needs_solving(model, recipe)
    if recipe.target and (recipe.lowers or sizes_by_compiling):
        rehearse(model, grids, recipe.target)
    return Job(recipe, model, documents, describe_text(text), cut, tasks, estimate)
