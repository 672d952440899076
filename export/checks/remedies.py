"""What to try when a model's KL is past the limit. Each option named is one that this model and target accept."""

from dataclasses import replace

from export.recipe.modes import scheme_name
from export.recipe.settings import GridOptions
from export.weights.plan import base_plan
from runtime.model.model import Model
from runtime.records.scores import Against, Check
from runtime.system.errors import Refusal

GROUP = 32


def takes_groups(model: Model, grids: GridOptions) -> bool:
    try:
        base_plan(model.decoder, replace(grids, group_size=GROUP))
    except Refusal:
        return False
    return True


def for_kl(model: Model, grids: GridOptions, check: Check, limit: float) -> str:
    solved, scheme = model.history.recipe, grids.scheme
    effort, tries = solved.get("effort"), []
    if scheme.bits < 8:
        if check.on.name and str(check.on) in check.past(limit):
            tries.append(f"--calibration_data with other text like {check.on}")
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
