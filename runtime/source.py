"""What a user's SOURCE is: a hub id, a folder, the three files of Meta's format, or a model and an adapter."""

import argparse
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtime.system.errors import Refusal
from runtime.system.privacy import last_name, printable


@dataclass(frozen=True)
class MetaFiles:
    checkpoint: str
    tokenizer: str
    params: str | None = None  # llama2.c keeps these in its checkpoint

    def __str__(self) -> str:
        return self.checkpoint


@dataclass(frozen=True)
class Adapted:
    """A model, and a PEFT adapter to merge into it."""

    base: str
    adapter: str

    def __post_init__(self) -> None:
        for key, name in vars(self).items():  # a program may give paths
            object.__setattr__(self, key, str(name))

    def __str__(self) -> str:
        return self.adapter


Source = str | MetaFiles | Adapted  # a hub id may end in @REVISION


def canonical(source: Source) -> Source:
    """A name for the source that still finds it from another working directory."""

    def absolute(name: str) -> str:
        path = Path(os.path.expanduser(name))
        return str(path.absolute()) if path.exists() else name

    if isinstance(source, str):
        return absolute(source)
    return type(source)(**{key: name and absolute(name) for key, name in vars(source).items()})


def paths(source: Source) -> list[Path]:
    """Those of its files and folders that are on this machine."""
    names = [source] if isinstance(source, str) else list(vars(source).values())
    return [path for name in names if name and (path := Path(os.path.expanduser(name))).exists()]


def public_name(source: Source) -> str:
    """A hub id, or the last name of a path, since the folders above it are nobody else's business."""
    if isinstance(source, Adapted):
        return public_name(source.adapter)
    if found := paths(source):
        return last_name(os.path.abspath(found[0]))
    name = str(source)
    return last_name(name) if os.path.isabs(name) else printable(name.partition("@")[0])  # a folder may be gone


def to_json(source: Source | None) -> Any:
    return vars(source) if isinstance(source, MetaFiles | Adapted) else source


def from_json(stored: Any) -> Source | None:
    if isinstance(stored, dict):
        return Adapted(**stored) if "adapter" in stored else MetaFiles(**stored)
    return stored


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("other ways to name the model")
    group.add_argument("--revision", help="a branch, tag or commit of the hub id; ID@REVISION is the same")
    group.add_argument(
        "--adapter", metavar="PATH", help="a PEFT adapter to merge into it; one given alone finds its base"
    )
    group.add_argument("-c", "--checkpoint", metavar="PATH", help="Meta's consolidated.00.pth, or llama2.c's .pt")
    group.add_argument("-p", "--params", metavar="PATH", help="Meta's params.json")
    group.add_argument("-t", "--tokenizer_path", metavar="PATH", help="tokenizer.model or tokenizer.json")


def from_flags(args: argparse.Namespace, named: str | None, default: str | None = None) -> Source:
    """The model that a command line names: `named` is its SOURCE or --model."""
    if args.checkpoint:
        if named or args.revision or args.adapter:
            raise Refusal("-c, -p and -t name the model by themselves. Drop the other name, or drop them.")
        if not args.tokenizer_path:
            raise Refusal("-c needs -t, the model's tokenizer.model or tokenizer.json.")
        return MetaFiles(args.checkpoint, args.tokenizer_path, args.params)
    if args.params or args.tokenizer_path:
        raise Refusal("-p and -t go with -c, the checkpoint. A hub id or folder brings its own.")
    if args.adapter and not named and not args.revision:
        return args.adapter
    if not (name := named or default):
        raise Refusal("Name the model: a hub id, a checkpoint folder, a bundle, or -c, -p and -t.")
    if args.revision and paths(name):
        raise Refusal(f"--revision is for a hub id, and {name} is on this machine. Drop it.")
    name = f"{name}@{args.revision}" if args.revision else name
    return Adapted(name, args.adapter) if args.adapter else name
