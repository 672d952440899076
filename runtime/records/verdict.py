"""The one verdict on a bundle. The exit status, the closing table, the report and `runtime.inspect` all give this."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from runtime.records.manifest import Manifest
from runtime.records.scores import Against, Kind, Row


class Status(StrEnum):
    VERIFIED = "verified"  # all that ships was compared with the float model, through the eager one
    UNVERIFIED = "unverified"  # nothing failed, but something was not shown
    FAILED = "failed"


@dataclass(frozen=True)
class Verdict:
    status: Status
    reasons: tuple[str, ...] = ()  # those for the status, and then the caveats, which even a verified bundle may have

    def rows(self) -> list[tuple[str, str]]:
        return [("Verdict", self.status.value), *(("", reason) for reason in self.reasons)]


NOT_AGAINST_FLOAT = {
    Against.IMPORTED: "It was checked against weights that another tool had quantized, not against the float model.",
    Against.UNROUNDED: "The float model was not found, so this check does not show what the weights' rounding lost.",
    Against.UNKNOWN: "Whether it was checked against the float model is unknown.",
}


def judge(manifest: Manifest, damaged: Sequence[str] = ()) -> Verdict:
    """`damaged` names the files that no longer have the manifest's hashes."""
    named = tuple(caveats(manifest))
    if reasons := tuple(failures(manifest, damaged)):
        return Verdict(Status.FAILED, reasons + named)
    if reasons := tuple(gaps(manifest)):
        return Verdict(Status.UNVERIFIED, reasons + named)
    return Verdict(Status.VERIFIED, named)


def failures(manifest: Manifest, damaged: Sequence[str] = ()) -> Iterator[str]:
    if damaged:
        yield f"{', '.join(damaged)}: not as exported. Copy the bundle again."
    if manifest.failure:
        yield manifest.failure
    for check, row in manifest.solved.failed_rows(manifest.max_kl):
        when = "" if check == manifest.check else " An earlier check of these weights measured that."
        measured = f"KL from {check.reference} is {row.score.kl:.3f} on {row.on.name}"
        yield f"{measured}, past --max-kl {manifest.max_kl}.{when}"
    for reason in manifest.solved.failed_tasks.values():
        yield f"{reason}."
    if manifest.verification:
        yield from manifest.verification.failures()
        for name, verified in manifest.verification.sha256.items():
            if name in manifest.files and manifest.files[name].sha256 != verified:
                yield f"{name} changed after it was verified. Export again."


def gaps(manifest: Manifest) -> Iterator[str]:
    against = manifest.check.against if manifest.check else Against.UNKNOWN
    if against is not Against.FLOAT:
        yield f"{NOT_AGAINST_FLOAT[against]} Export its quantized/ folder again with --reference FLOAT_MODEL."
    if manifest.target is None:
        yield "No program was compiled. This folder has a quantized checkpoint and no program."
        return
    if manifest.verification is None:
        yield "The compiled program was not run (--no-verify)."
    else:
        yield from manifest.verification.gaps()
    if manifest.phone_text:
        yield from manifest.phone_text.gaps()


def caveats(manifest: Manifest) -> Iterator[str]:
    """What nobody asked to gate: tasks whose scores fell, and languages and kinds of text past the limit."""
    for task in manifest.check.task_scores if manifest.check and manifest.max_task_drop is None else ():
        if fell := [metric.change() for metric in task.metrics if metric.higher_is_better and metric.is_past(0)]:
            yield f"Not gated, but on {task.name}, {' and '.join(fell)}. To fail such an export, give --max-task-drop."
    past = [row for _, row in manifest.solved.rows_past(manifest.max_kl)]
    failed = {row.on for row in past if row.is_gated}
    ungated = {row.on: row for row in reversed(past) if row.on not in failed}  # of two, the earlier is against float
    rows = sorted(ungated.values(), key=lambda row: row.on.name)
    opening = f"Not gated, but past --max-kl {manifest.max_kl}:"
    if languages := [row for row in rows if row.on.kind is Kind.LANGUAGE]:
        flag = f"--languages {','.join(sorted(row.on.key for row in languages))}"
        if len(languages) == 1:
            remedy = f"If the app serves it, export the float model with {flag}."
        else:
            remedy = f"Export the float model with those of {flag} that the app serves."
        yield f"{opening} {with_kl(languages)}. {remedy}"
    if kinds := [row for row in rows if row.on.kind is not Kind.LANGUAGE]:
        remedy = (
            "If the app needs such text, export the float model with some as --calibration_data and some as --text."
        )
        yield f"{opening} {with_kl(kinds)}. {remedy}"


def with_kl(rows: Sequence[Row]) -> str:
    return ", ".join(f"{row.on.name} (KL {row.score.kl:.3f})" for row in rows)
