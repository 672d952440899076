"""Quantize a Llama-family model, check it, and compile it for a phone."""

import argparse
import sys
import types
from collections.abc import Sequence
from dataclasses import Field
from typing import Any, get_args, get_origin

from export.recipe import executorch_flags
from export.recipe.options import OPTIONS, Recipe
from runtime import defaults, source
from runtime.cli import terminal
from runtime.system.marks import collective


def argument(option: Field[Any]) -> dict[str, Any]:
    """argparse's settings for one field of the recipe."""
    settings = {key: value for key, value in option.metadata.items() if key not in ("group", "flags", "least")}
    kind = get_args(option.type)[0] if isinstance(option.type, types.UnionType) else option.type
    if option.default not in (None, ()) and option.default is not False:
        settings["help"] += f" (default: {'on' if option.default is True else option.default})"
    if kind is bool:
        return settings | {"action": argparse.BooleanOptionalAction if option.default else "store_true"}
    if get_origin(kind) is tuple:
        return {"action": "extend", "nargs": "+", "metavar": "TEXT"} | settings
    names: dict[Any, str] = {int: "N", float: "X", str: "TEXT"}
    return {"type": kind, "metavar": None if "choices" in settings else names.get(kind, "PATH")} | settings


def parser() -> terminal.Parser:
    parser = terminal.Parser("export.llama", __doc__)
    parser.usage = "%(prog)s [--model SOURCE] [-qmode SCHEME-SOLVER] [-o OUT] [options]"
    groups = {option.metadata["group"]: None for option in OPTIONS.values()}
    sections = {title: parser.add_argument_group(title) for title in groups}
    for option in OPTIONS.values():
        flags = [*option.metadata["flags"], f"--{option.name}"]
        section = sections[option.metadata["group"]]
        section.add_argument(*flags, dest=option.name, default=argparse.SUPPRESS, **argument(option))
    parser.add_argument("--json", action="store_true", help="print the manifest as one line, instead of the table")
    source.add_flags(parser)
    executorch_flags.add_flags(parser)
    return parser


def recipe_from(args: argparse.Namespace) -> Recipe:
    given = {name: value for name, value in vars(args).items() if name in OPTIONS}
    model = source.from_flags(args, given.get("model"), defaults.MODEL)
    return executorch_flags.translate(args, given | {"model": model, "named": frozenset(given)})


@collective
def command(args: argparse.Namespace) -> None:
    recipe = recipe_from(args)

    from export import fleet, pipeline
    from export.report import summary

    if recipe.is_fleet:
        fleet.export(recipe, announce=summary.print_fleet_json if args.json else summary.print_fleet)
    else:
        pipeline.export(recipe, announce=summary.print_json if args.json else summary.print_summary)


def main(argv: Sequence[str] | None = None) -> int:
    return terminal.run(parser(), command, argv)


if __name__ == "__main__":
    sys.exit(main())
