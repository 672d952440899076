"""What to try when a model's KL is past the limit. Each option named is one that this model and target accept."""

from dataclasses import replace

from eval.languages import ENGLISH
from export.recipe.modes import scheme_name
from export.recipe.settings import GridOptions
from export.weights.plan import base_plan
from runtime.model.model import Model
from runtime.records.scores import Against, Check, Kind, Row
from runtime.system.errors import Refusal

GROUP = 32


def takes_groups(model: Model, grids: GridOptions) -> bool:
    try:
        base_plan(model.decoder, replace(grids, group_size=GROUP))
    except Refusal:
        return False
    return True


def for_texts(model: Model, rows: list[Row]) -> list[str]:
    """The calibration that would fit the weights to the texts that failed."""
    files = dict.fromkeys(row.on.name for row in rows if row.on.kind is Kind.FILE)
    tries = [f"--calibration_data with other text like {' and '.join(files)}"] if files else []
    if not files and any(row.on.kind is Kind.ANSWERS and row.on.key for row in rows):
        tries.append("--calibration_data with other conversations like yours")
    languages = {row.on.key: row.on.name for row in rows if row.on.kind is Kind.LANGUAGE and row.on.key != ENGLISH}
    solved_for = set(model.history.recipe.get("languages", ()))
    if not languages.keys() <= solved_for:
        tries.append(f"--languages {','.join(sorted({*model.history.languages, *languages}))}")
    elif languages:
        tries.append(f"--calibration_data with text in {' and '.join(languages.values())}")
    return tries


def for_kl(model: Model, grids: GridOptions, failed: list[tuple[Check, Row]]) -> str:
    """`failed` has each row that is past the limit, with its check, from the earliest to the latest."""
    check = failed[-1][0]
    solved, scheme = model.history.recipe, grids.scheme
    effort, tries = solved.get("effort"), []
    if scheme.bits < 8:
        tries += for_texts(model, [row for _, row in failed])
        if effort != "max":
            tries.append("--effort max")
        if not (solved.get("group_size") or scheme.group_size) and takes_groups(model, grids):
            tries.append(f"-G {GROUP}")
        if effort != "none" and not (solved.get("target_kl") or solved.get("target_size")):
            tries.append("--target-kl X")
        tries.append(f"-qmode {scheme_name(scheme.backend, 8)}")
    elif effort == "none":
        tries.append("--effort quick")
    if grids.target:
        tries += grids.target.remedies(model.decoder)
    remedy = f"Export the float model with {', '.join(tries)}; or " if tries else ""
    remedy += f"{'to' if tries else 'To'} accept the loss, raise --max-kl."
    if check.against is Against.FLOAT and model.history.origin.weights_digest is None:
        remedy += f"\nThis checkpoint has no hash of its source. If {check.reference} has changed, give --reference."
    return remedy
