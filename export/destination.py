"""Makes an output folder appear whole or not at all, and never at the cost of a user's files."""

import itertools
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runtime import bundle
from runtime.errors import Refusal


def unused(path: Path) -> Path:
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(candidate for candidate in itertools.chain([path], numbered) if not candidate.exists())


def check_replaceable(folder: Path) -> None:
    """A folder may be replaced if it holds nothing but what an earlier export wrote, unchanged."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise Refusal(f"{folder} is a file. Give -o a new or empty folder.")
    manifest = bundle.read_manifest(folder) if bundle.is_bundle(folder) else {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        ours = bool(manifest) and (name == bundle.MANIFEST or bundle.is_intact(folder, manifest, name))
        if not ours and not (path.is_dir() and not path.is_symlink()):
            raise Refusal(f"{folder} holds {name}, which this tool did not write. Give -o a new or empty folder.")


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A place to build in, on the same file system. What is still there at the end is removed."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
        work = Path(scratch) / "new"
        work.mkdir()
        yield work


def publish(work: Path, folder: Path) -> Path:
    """Move finished work into place. If someone has put files there meanwhile, it goes beside them."""
    try:
        check_replaceable(folder)
    except Refusal:
        folder = unused(folder)
    if folder.exists() and (folder.is_mount() or folder.samefile(".")):  # such a folder must stay where it is
        for path in folder.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        for new in sorted(work.iterdir(), key=lambda path: path.name == bundle.MANIFEST):
            shutil.move(new, folder)
        return folder
    if folder.exists():
        shutil.rmtree(old := work.with_name("old"), ignore_errors=True)
        folder.rename(old)
    return work.rename(folder)
