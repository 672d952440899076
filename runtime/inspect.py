"""Say what a bundle holds and what a phone needs to run it, check every file's hash, and give the verdict."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from runtime import bundle, fleet
from runtime.cli import terminal
from runtime.cli.tables import print_rows
from runtime.engines.pte.contents import Method, methods
from runtime.records.manifest import Manifest
from runtime.records.program import PHONE_PTE, PteProgram, Rows
from runtime.records.serialization import to_json
from runtime.records.verdict import Status, Verdict, judge
from runtime.system.errors import CheckFailed, Refusal
from runtime.system.files import read_json


def parser() -> terminal.Parser:
    parser = terminal.Parser("runtime.inspect", __doc__)
    parser.add_argument("bundle", metavar="BUNDLE", type=Path)
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")
    return parser


@dataclass(frozen=True)
class Inspection:
    manifest: Manifest
    damaged: list[str]  # the files that are missing or changed
    added: list[str]  # those that the export did not write, and that the verdict says nothing of
    methods: list[Method]

    @property
    def verdict(self) -> Verdict:
        return judge(self.manifest, self.damaged)


def inspect(folder: Path) -> Inspection:
    if not bundle.is_bundle(folder):
        raise Refusal(f"{folder} is not a bundle. Give the folder that holds {bundle.MANIFEST}.")
    manifest = bundle.read_manifest(folder)
    damaged = [name for name in manifest.files if not bundle.is_intact(folder, manifest, name)]
    added = [name for name in bundle.file_names(folder) if name not in manifest.files]
    readable = isinstance(manifest.target, PteProgram) and PHONE_PTE in manifest.files and PHONE_PTE not in damaged
    return Inspection(manifest, damaged, added, methods(folder / PHONE_PTE) if readable else [])


def runs(ports: list[str]) -> str:
    counted = ((port, len(list(run))) for port, run in groupby(ports))
    return ", ".join(port if count == 1 else f"{count} x {port}" for port, count in counted)


def rows(found: Inspection) -> Rows:
    manifest, origin = found.manifest, found.manifest.solved.origin
    yield "Source", manifest.source
    yield "Made from", f"{origin}, whose weights' hash is {origin.weights_digest or 'unknown'}"
    yield "Context", f"{manifest.context} tokens"
    for method in found.methods:
        calls = ", ".join(f"{count} x {backend}" for backend, count in method.partitions.items())
        yield method.name, f"partitions: {calls}; {method.partition_bytes / 1e6:.1f} MB"
        yield "  other operators", ", ".join(method.operators) or "none"
        yield "  inputs", runs(method.inputs)
        yield "  outputs", runs(method.outputs)
    if manifest.phone_file:
        yield from manifest.phone_rows()
    if manifest.verification:
        yield from manifest.verification.rows()
    for name, file in manifest.files.items():
        yield name, f"{file.bytes:,} bytes, {'MISSING OR CHANGED' if name in found.damaged else 'SHA-256 matches'}"
    for name in found.added:
        yield name, "not written by the export, and not verified"
    yield from found.verdict.rows()


def as_json(found: Inspection, folder: Path) -> dict[str, Any]:
    stored = bundle.manifest_json(found.manifest)
    files = found.manifest.files.items()
    return {
        "format_version": read_json(folder / bundle.MANIFEST)["format_version"],
        "verdict": to_json(found.verdict),
        **{key: stored.get(key) for key in ("source", "context", "target", "verification")},
        "origin": stored["solved"]["origin"],
        "files": {name: {"bytes": file.bytes, "intact": name not in found.damaged} for name, file in files},
        "added_files": found.added,
        "methods": [to_json(method) for method in found.methods],
    }


def show_bundle(folder: Path, in_json: bool) -> Verdict:
    found = inspect(folder)
    if in_json:
        print(json.dumps(as_json(found, folder)))
    else:
        print_rows(rows(found))
    return found.verdict


def show_fleet(folder: Path, in_json: bool) -> Verdict:
    listed = fleet.read_fleet(folder)
    damaged = fleet.damaged_files(folder, listed)
    readable = [name for name in listed.targets if f"{name}/{bundle.MANIFEST}" not in damaged]
    manifests = {name: bundle.read_manifest(folder / name) for name in readable}
    verdict = fleet.judge_all(manifests, damaged)
    if in_json:
        print(json.dumps(fleet.fleet_json(listed, verdict)))
    else:
        print_rows([*fleet.target_rows(listed, manifests), *verdict.rows()])
    return verdict


def command(args: argparse.Namespace) -> None:
    verdict = (show_fleet if fleet.is_fleet(args.bundle) else show_bundle)(args.bundle, args.json)
    if verdict.status is Status.FAILED:
        raise CheckFailed("\n".join(verdict.reasons))


def main(argv: Sequence[str] | None = None) -> int:
    return terminal.run(parser(), command, argv)


if __name__ == "__main__":
    sys.exit(main())
