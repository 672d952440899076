"""Opens all that an export needs, and refuses whatever would fail later, before any weight is solved."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from backends.target import Target
from eval.data.documents import Document
from eval.tasks import TaskRun
from eval.text import check_readable
from export import budget
from export.calibration.samples import user_documents, user_samples
from export.checks.rehearsal import rehearse
from export.checks.texts import CheckTexts, choose_texts
from export.quantize.reuse import adopt_trained_codes, kept_grids, obstacle
from export.recipe.for_model import check_nothing_is_ignored, resolve
from export.recipe.options import Recipe
from export.recipe.settings import CalibrationOptions, Settings
from export.weights.mixed_precision import spare_bytes
from export.weights.plan import HEAD, base_plan, fitted_samples, keeps_tie, rare_share, weight_bytes
from export.workspace import destination
from runtime import bundle, fleet
from runtime.checkpoint.load import open_checkpoint
from runtime.checkpoint.origin import load_origin, load_reference
from runtime.model import activations
from runtime.model.layers import place
from runtime.model.model import Model, check_context, for_export
from runtime.records.phone_text import OWN_RUNNER_ONLY
from runtime.source import canonical, paths
from runtime.system.errors import Refusal
from runtime.system.progress import note
from runtime.system.shares import one_for_each
from runtime.tokenizer.template_options import read_options


@dataclass(frozen=True)
class Job:
    settings: Settings
    model: Model  # the job's own copy, on its device
    keeps_weights: bool  # it is quantized already, on grids that the target has
    solves_again: str | None  # why not, if it is quantized
    documents: list[Document]  # the user's, to calibrate on
    texts: CheckTexts
    tasks: TaskRun
    estimate: budget.Budget


def output_folder(recipe: Recipe) -> Path:
    if recipe.output_dir:
        return recipe.output_dir.expanduser().resolve()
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


def check_target_context(target: Target | None, context: int) -> None:
    """With --eval-only too, whose result is meant for that target."""
    if target and context > target.longest_context:
        longest = target.longest_context
        raise Refusal(f"{target.name} takes a context of at most {longest} tokens. Lower --max_seq_len to that.")


def open_model(recipe: Recipe) -> Model:
    """What the small files can show is tried before the weights are fetched."""
    fleet.refuse_as_model(recipe.model)
    opened = open_checkpoint(recipe.model)
    check_context(opened.config, recipe.max_seq_len or opened.context)
    if opened.record is None:  # one of ours may have another scheme than the default
        check_target_context(Settings.of(recipe).quantize.target, recipe.max_seq_len or opened.context)
    opened.tokenizer.with_template_options(read_options(recipe.chat_template_kwargs)).check_template()
    opened.note_what_is_left_out()
    return opened.load()


def preflight(
    recipe: Recipe, model: Model | None, device: torch.device, scratch: Path, tasks: TaskRun | None = None
) -> Job:
    """`model` and `tasks` are in memory, to take in place of the recipe's. `scratch` is where the work will be kept."""
    documents = user_documents(CalibrationOptions.of(recipe))
    for path in recipe.text:
        check_readable(path)
    tasks = tasks or recipe.task_run
    _ = tasks.digest  # which loads them, and must come before lm-eval fills in their settings

    model = model or open_model(recipe)
    model = replace(model, tokenizer=model.tokenizer.with_template_options(read_options(recipe.chat_template_kwargs)))
    model.tokenizer.check_template()
    model = adopt_trained_codes(model, recipe)
    recipe = resolve(recipe, model)
    model = for_export(model, recipe.max_seq_len or model.decoder.context)
    place(model.decoder, device)
    settings = Settings.of(recipe)
    options, target = settings.quantize, settings.quantize.target
    check_target_context(target, model.decoder.context)

    solves_again = obstacle(model, target)
    keeps_weights = model.is_quantized and not solves_again
    grids = kept_grids(model, target) if keeps_weights else base_plan(model.decoder, options.grids)
    samples = 0 if keeps_weights else fitted_samples(grids, options)
    check_nothing_is_ignored(model, recipe, documents, keeps_weights, fitted=samples > 0)
    if 0 < samples < one_for_each():
        raise Refusal(f"Each of the {one_for_each()} ranks needs a sample. Raise --calibration_samples.")
    sized = recipe.target_size if not keeps_weights else None
    if sized:
        head = grids[HEAD].size(*model.decoder.lm_head.shape)
        narrowed = rare_share(model.decoder, options) * head / 2  # its rare bands take 4 bits, not 8
        shared = head if keeps_tie(model.decoder, grids, target) else 0
        spare_bytes(weight_bytes(model.decoder, grids) - narrowed - shared, sized)
    if recipe.reference:
        load_reference(model, recipe.reference)
        if model.history.origin.is_float is not False:  # another tool's checkpoint is its own origin
            model = replace(model, origin_places=(canonical(recipe.reference), *model.origin_places))
    if recipe.save_format == "fake" and load_origin(model) is None:
        raise Refusal("--save-format fake keeps the float weights, and they were not found. Give --reference.")

    texts = choose_texts(model.tokenizer, model.decoder.context, settings.check)
    if tasks.names:
        from eval.harness import rehearse_tasks  # slow to import

        rehearse_tasks(model.tokenizer, model.decoder.context, tasks)
    sample_length = user_samples(model, options.calibration, documents, samples).shape[1]
    window = min(texts.longest, model.decoder.context)
    estimate = budget.estimate(model.decoder, grids, settings, not keeps_weights, window, sample_length)
    budget.require(estimate, device, scratch, target.savings(model.decoder) if target and recipe.lowers else ())
    if target and (recipe.lowers or sized):  # a size is measured by compiling
        rehearse(model, grids, target)
    if target and not target.has_stock_runner(model.decoder):
        note(f"On {target.name}, {OWN_RUNNER_ONLY}.")
    if solves_again:
        note(f"{solves_again}, so the weights must be solved again.")
        activations.clear(model.decoder)
    return Job(settings, model, keeps_weights, solves_again, documents, texts, tasks, estimate)
