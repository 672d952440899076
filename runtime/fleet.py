"""The folder that an export for several chips makes: a bundle for each program, and `ship/`, which apps download."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtime import bundle
from runtime.records.manifest import File, Manifest
from runtime.records.program import Rows
from runtime.records.serialization import from_json, to_json
from runtime.records.verdict import Status, Verdict, judge
from runtime.records.versioned import FORMAT_VERSION, read_current
from runtime.source import Source, paths
from runtime.system.errors import Refusal

MANIFEST, SHIP = "fleet.json", "ship"


@dataclass(frozen=True)
class Fleet:
    """`fleet.json`."""

    targets: dict[str, list[str]]  # by each bundle's folder, the chips that it serves
    files: dict[str, File]  # all but fleet.json itself


def is_fleet(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def read_fleet(folder: Path) -> Fleet:
    return from_json(Fleet, read_current(folder / MANIFEST, []), folder / MANIFEST)


def refuse_as_model(source: Source) -> None:
    for folder in filter(is_fleet, paths(source)):
        bundles = " or ".join(str(folder / name) for name in read_fleet(folder).targets)
        raise Refusal(f"{folder} holds a fleet, and not one model. Give {bundles}.")


def judge_all(manifests: Mapping[str, Manifest], damaged: Sequence[str] = ()) -> Verdict:
    """The worst of the bundles' verdicts. A reason is given once, after the names of those that it holds for."""
    verdicts = {name: judge(manifest) for name, manifest in manifests.items()}
    holders: dict[str, list[str]] = {}
    for name, verdict in verdicts.items():
        for reason in verdict.reasons:
            holders.setdefault(reason, []).append(name)
    reasons = [f"{', '.join(names)}: {reason}" for reason, names in holders.items()]
    if damaged:
        return Verdict(Status.FAILED, (f"{', '.join(damaged)}: not as exported. Copy the fleet again.", *reasons))
    return Verdict(max((verdict.status for verdict in verdicts.values()), key=list(Status).index), tuple(reasons))


def fleet_json(fleet: Fleet, verdict: Verdict) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "verdict": to_json(verdict), **to_json(fleet)}


def target_rows(fleet: Fleet, manifests: Mapping[str, Manifest]) -> Rows:
    for name, manifest in manifests.items():
        yield ", ".join(fleet.targets[name]), "; ".join(facts(manifest))


def facts(manifest: Manifest) -> Iterator[str]:
    yield judge(manifest).status.value
    if manifest.check:
        yield f"KL {manifest.check.text.kl:.4f}"
    if manifest.phone_file:
        yield f"{manifest.phone_file.bytes / 1e6:.1f} MB"
    if manifest.target and (speed := manifest.target.speed_estimate()):
        yield speed


def damaged_files(folder: Path, fleet: Fleet) -> list[str]:
    return [name for name, file in fleet.files.items() if not bundle.matches(folder / name, file)]
