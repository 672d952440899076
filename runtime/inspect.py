"""Say what a bundle holds and what a phone needs to run it, and check every file's hash."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

from runtime import bundle, cli
from runtime.contents import methods
from runtime.errors import CheckFailed, Refusal
from runtime.tables import Rows, phone, print_rows


def parser() -> cli.Parser:
    parser = cli.Parser("runtime.inspect", __doc__)
    parser.add_argument("bundle", metavar="BUNDLE", type=Path)
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")
    return parser


def inspect(folder: Path) -> dict[str, Any]:
    if not bundle.is_bundle(folder):
        raise Refusal(f"{folder} is not a bundle. Give the folder that holds {bundle.MANIFEST}.")
    manifest = bundle.read_manifest(folder)
    files = {
        name: {"bytes": entry["bytes"], "intact": bundle.is_intact(folder, manifest, name)}
        for name, entry in manifest["files"].items()
    }
    readable = files.get(bundle.PHONE_PTE, {}).get("intact")
    facts = {key: manifest.get(key) for key in ("format_version", "source", "context", "target", "verification")}
    return facts | {"files": files, "methods": [*map(asdict, methods(folder / bundle.PHONE_PTE))] if readable else []}


def runs(ports: list[str]) -> str:
    counted = ((port, len(list(run))) for port, run in groupby(ports))
    return ", ".join(port if count == 1 else f"{count} x {port}" for port, count in counted)


def rows(facts: dict[str, Any]) -> Rows:
    yield "Source", str(facts["source"])
    yield "Context", f"{facts['context']} tokens"
    for method in facts["methods"]:
        calls = ", ".join(f"{count} x {backend}" for backend, count in method["partitions"].items())
        yield method["name"], f"partitions: {calls}; {method['partition_bytes'] / 1e6:.1f} MB"
        yield "  other operators", ", ".join(method["operators"]) or "none"
        yield "  inputs", runs(method["inputs"])
        yield "  outputs", runs(method["outputs"])
    if facts["methods"]:
        yield from phone(facts["target"])
    checked = facts["verification"]
    yield "Verified", f"{checked['ran']}: KL {max(checked['kl'].values()):.5f} from eager" if checked else "no"
    for name, file in facts["files"].items():
        yield name, f"{file['bytes']:,} bytes, {'SHA-256 matches' if file['intact'] else 'MISSING OR CHANGED'}"


def command(args: argparse.Namespace) -> None:
    facts = inspect(args.bundle)
    print(json.dumps(facts)) if args.json else print_rows(rows(facts))
    if damaged := [name for name, file in facts["files"].items() if not file["intact"]]:
        raise CheckFailed(f"{', '.join(damaged)}: not as exported. Copy the bundle again.")


def main(argv: Sequence[str] | None = None) -> int:
    return cli.run(parser(), command, argv)


if __name__ == "__main__":
    sys.exit(main())
