"""One export for several chips: the NPU's weights are solved and checked once, and compiled and verified for each.

Each program is an export of its own, into a folder of the fleet's workshop. So each has a whole bundle, and a stopped
run goes on inside the one that it had reached.
"""

import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from backends.catalog import CPU
from eval.tasks import TaskRun
from export import pipeline
from export.app.ship import write_ship
from export.preflight import Job, input_paths, open_model, preflight
from export.recipe.for_fleet import for_cpu, for_solved, programs_for
from export.recipe.options import Recipe
from export.report.page import write_fleet_report
from export.workspace import destination
from export.workspace.steps import Work, code_digest, input_digest
from runtime import bundle, fleet
from runtime.checkpoint.load import load_model
from runtime.model.model import Model
from runtime.records.manifest import Manifest
from runtime.system import ranks
from runtime.system.errors import CheckFailed, HalfbyteError, Refusal
from runtime.system.files import write_json
from runtime.system.progress import journal, note, stage

Announce = Callable[[Path, fleet.Fleet, Mapping[str, Manifest]], None]
LINKED_BYTES = 2**20  # a file this large is kept on disk once, however many bundles have it


def export(recipe: Recipe, model: Model | None = None, announce: Announce | None = None) -> tuple[Path, dict[str, Any]]:
    """Returns the fleet's folder and its `fleet.json`. The first program that fails ends the run, with no `ship/`."""
    with ranks.joined(recipe.device) as device, journal():
        if ranks.world() > 1:
            raise Refusal(
                "Under torchrun, solve for one chip with --eval-only. Then export its quantized/ for them all."
            )
        with pipeline.opened_output(recipe, model) as (folder, shop):
            targets, staged, tasks = programs_for(recipe), shop.folder / "new", recipe.task_run
            with stage("Preflight"):
                model = model or open_model(recipe)
                destination.check_apart(folder, input_paths(model))
                recipes = {name: own_recipe(recipe, name, model, staged) for name in targets}
                keys = {
                    name: key_of(preflight(each, model, device, shop.folder, tasks)) for name, each in recipes.items()
                }
            clear_others(staged, targets)
            error = export_each(recipes, keys, model, tasks, shop)

            manifests = {name: bundle.read_manifest(staged / name) for name in targets if (staged / name).exists()}
            if error is None:
                write_ship(staged, targets)
            listed = seal(staged, targets, manifests)
            written = (
                destination.set_aside(staged, folder) if error else destination.publish(staged, folder, shop.folder)
            )
            if announce:
                announce(written, listed, manifests)
            if error:
                raise moved(error, written)
    if written != folder:
        raise Refusal(f"Other files appeared in {folder} meanwhile, so the fleet is in {written}.")
    return folder, fleet.fleet_json(listed, fleet.judge_all(manifests))


def own_recipe(recipe: Recipe, name: str, model: Model, staged: Path) -> Recipe:
    own = for_cpu(recipe, model.is_quantized) if name == CPU else replace(recipe, soc_model=name)
    return replace(own, output_dir=staged / name)


def key_of(job: Job) -> list[object]:
    """All that a finished bundle depends on."""
    return [code_digest(), input_digest(job.model), job.settings, job.documents, job.texts, job.tasks.digest]


def clear_others(staged: Path, targets: Mapping[str, object]) -> None:
    """What a stopped run left, but for the bundles that are still wanted and their workshops."""
    staged.mkdir(exist_ok=True)
    wanted = {path for name in targets for path in (staged / name, destination.workshop_path(staged / name))}
    for path in set(staged.iterdir()) - wanted:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def export_each(
    recipes: Mapping[str, Recipe], keys: Mapping[str, list[object]], source: Model, tasks: TaskRun, shop: Work
) -> HalfbyteError | None:
    """Returns the error of a program that failed. Its bundle is then in its folder too."""
    first = next(iter(recipes.values())).output_dir
    assert first
    for at, (name, recipe) in enumerate(recipes.items()):
        folder, follows = first.with_name(name), at > 0 and name != CPU
        solved = bundle.read_manifest(first) if follows else None
        step = shop.part(name, keys[name], solved and solved.files)
        if step.has("done") and bundle.is_bundle(folder):
            note(f"{name} was finished by an earlier run.")
            continue
        note(f"For {name}:")
        shutil.rmtree(folder, ignore_errors=True)
        step.save("begun", True)  # so that the workshop is kept from now on
        try:
            if solved:
                pipeline.export(follower(recipe, solved), load_model(str(first)), tasks=tasks)
            else:
                pipeline.export(recipe, source, tasks=tasks)
        except HalfbyteError as error:
            if error.kept is None:
                raise
            error.kept.rename(folder)
            for later in list(recipes)[at + 1 :]:
                shutil.rmtree(first.with_name(later), ignore_errors=True)
            return error
        step.save("done", True)
    return None


def follower(recipe: Recipe, solved: Manifest) -> Recipe:
    """An older chip may lack the first one's width of cache."""
    backend = recipe.find_backend()
    static = backend and backend.target(recipe.target_options).static
    return for_solved(recipe, keeps_ranges=not static or solved.cache_bits in static.cache_widths)


def seal(staged: Path, targets: dict[str, list[str]], manifests: Mapping[str, Manifest]) -> fleet.Fleet:
    for workshop in staged.glob(f".*{destination.WORKSHOP}"):
        shutil.rmtree(workshop)
    targets = {name: targets[name] for name in manifests}
    write_fleet_report(staged, targets, manifests)
    listed, first_with = fleet.Fleet(targets, bundle.describe_files(staged)), dict[str, Path]()
    for name, file in listed.files.items():
        if file.bytes >= LINKED_BYTES and (same := first_with.setdefault(file.sha256, staged / name)) != staged / name:
            with suppress(OSError):  # FAT and some network disks have no links
                (staged / "link").hardlink_to(same)
                (staged / "link").replace(staged / name)
                (staged / "link").unlink(missing_ok=True)  # renaming onto the same file leaves it
    write_json(staged / fleet.MANIFEST, fleet.fleet_json(listed, fleet.judge_all(manifests)))
    return listed


def moved(error: HalfbyteError, kept: Path) -> CheckFailed:
    """Without the note that names a folder of the workshop, which is gone."""
    failure = CheckFailed(str(error))
    for remedy in error.__notes__:
        if str(error.kept) not in remedy:
            failure.add_note(remedy)
    failure.add_note(f"The bundles so far, with their quantized checkpoints, are kept in {kept}.")
    return failure
