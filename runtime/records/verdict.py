"""The one verdict on a bundle. The exit status, the closing table, the report and `runtime.inspect` all give this."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from runtime.records.manifest import Manifest
from runtime.records.scores import Against


class Status(StrEnum):
    VERIFIED = "verified"  # all that ships was compared with the float model, through the eager one
    UNVERIFIED = "unverified"  # nothing failed, but something was not shown
    FAILED = "failed"


@dataclass(frozen=True)
class Verdict:
    status: Status
    reasons: tuple[str, ...] = ()

    def rows(self) -> list[tuple[str, str]]:
        return [("Verdict", self.status.value), *(("", reason) for reason in self.reasons)]


NOT_AGAINST_FLOAT = {
    Against.IMPORTED: "It was checked against weights that another tool had quantized, not against the float model.",
    Against.UNROUNDED: "The float model was not found, so this check does not show what the weights' rounding lost.",
    Against.UNKNOWN: "Whether it was checked against the float model is unknown.",
}


def judge(manifest: Manifest, damaged: Sequence[str] = ()) -> Verdict:
    """`damaged` names the files that no longer have the manifest's hashes."""
    if reasons := tuple(failures(manifest, damaged)):
        return Verdict(Status.FAILED, reasons)
    if reasons := tuple(gaps(manifest)):
        return Verdict(Status.UNVERIFIED, reasons)
    return Verdict(Status.VERIFIED)


def failures(manifest: Manifest, damaged: Sequence[str]) -> Iterator[str]:
    if damaged:
        yield f"{', '.join(damaged)}: not as exported. Copy the bundle again."
    if manifest.failure:
        yield manifest.failure
    for check in manifest.solved.checks:
        when = "" if check == manifest.check else " An earlier check of these weights measured that."
        for where, kl in list(check.past(manifest.max_kl).items())[:1]:
            yield f"KL from {check.reference} is {kl:.3f} on {where}, past --max-kl {manifest.max_kl}.{when}"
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
        yield "No program was compiled. This folder has a quantized checkpoint and no .pte."
        return
    if manifest.verification is None:
        yield "The compiled program was not run (--no-verify)."
    else:
        yield from manifest.verification.gaps()
    if manifest.phone_text:
        yield from manifest.phone_text.gaps()
