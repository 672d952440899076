"""Makes an output folder appear whole or not at all, and never at the cost of a user's files.

Work is done beside the folder, and renamed into its place. Where that cannot be (a mount point, a read-only parent),
work is done inside it. Either way it is on the folder's own disk, and complete, before anything older is touched.
"""

import itertools
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from runtime import bundle, fleet
from runtime.system.errors import Refusal

WORKSHOP = ".halfbyte"
UNFINISHED = "unfinished"
# File managers and file systems make these unasked.
LITTER = (".DS_Store", "._*", "Thumbs.db", "desktop.ini", ".directory", "lost+found")
# Inside a workshop: a sealed bundle whose files have begun to replace the folder's, and the files that they replace.
LEAVING, ARRIVING, REPLACED = "leaving", "arriving", "replaced"


def unused(path: Path) -> Path:
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(candidate for candidate in itertools.chain([path], numbered) if not candidate.exists())


def can_work_beside(folder: Path) -> bool:
    """Whether something made beside the folder can be renamed into it. Only a trial shows a bind mount."""
    if not folder.exists():
        return True
    try:
        with tempfile.TemporaryDirectory(prefix=WORKSHOP, dir=folder.parent) as outside:
            (trial := Path(outside) / "trial").mkdir()
            trial.rename(folder / Path(outside).name).rmdir()
    except OSError:
        return False
    return True


def workshop_path(folder: Path) -> Path:
    beside = folder.with_name(f".{folder.name}{WORKSHOP}") if folder.name else None
    return beside if beside and can_work_beside(folder) else folder / WORKSHOP


def is_litter(path: Path) -> bool:
    return any(fnmatchcase(path.name, pattern) for pattern in LITTER)


def stays(entry: Path) -> bool:
    """Whether an entry of the output folder is no part of the bundle there, and is in nobody's way."""
    kept_failure = entry.name.startswith(UNFINISHED) and (bundle.is_bundle(entry) or fleet.is_fleet(entry))
    return is_litter(entry) or entry.name.startswith(WORKSHOP) or kept_failure


def contents(folder: Path) -> Iterator[str]:
    """The files that replacing the folder would destroy."""
    for entry in sorted(folder.iterdir()):
        if stays(entry):
            continue
        for path in [entry] if entry.is_symlink() else [entry, *entry.rglob("*")]:
            if (path.is_symlink() or not path.is_dir()) and not is_litter(path):
                yield path.relative_to(folder).as_posix()


def check_replaceable(folder: Path, bundles: bool = True) -> None:
    """A folder may be replaced if it is empty or, with `bundles`, if it holds only what an earlier export wrote."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise Refusal(f"{folder} is a file. Give a new or empty folder.")
    files, listing = None, fleet.MANIFEST if fleet.is_fleet(folder) else bundle.MANIFEST
    if bundles and (bundle.is_bundle(folder) or fleet.is_fleet(folder)):
        with suppress(Refusal):  # another tool's manifest.json is named below, like any other file
            files = (fleet.read_fleet(folder) if fleet.is_fleet(folder) else bundle.read_manifest(folder)).files
    for name in contents(folder):
        if files is None:
            raise Refusal(f"{folder} holds {name}, which would be lost. Give a new or empty folder.")
        if name != listing and not bundle.matches(folder / name, files.get(name)):
            raise Refusal(f"{folder} holds {name}, which this tool did not write. Give a new or empty folder.")


def check_apart(folder: Path, inputs: Iterable[Path]) -> None:
    """The folder must hold none of a job's inputs."""
    for path in inputs:
        enclosing = [path.resolve(), *path.resolve().parents]
        if folder in enclosing and not any(entry.parent == folder and stays(entry) for entry in enclosing):
            raise Refusal(f"{path} is an input, and writing {folder} would replace it. Give another output folder.")


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A place to build in, for work that need not survive a stop."""
    parent = workshop_path(folder).parent
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=WORKSHOP, dir=parent) as scratch:
        staged = Path(scratch) / "new"
        staged.mkdir()
        yield staged


def flush(folder: Path) -> None:
    """Else a power cut could leave empty files in the place of an earlier bundle."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def publish(staged: Path, folder: Path, shop: Path, bundles: bool = True) -> Path:
    """Move finished work from the workshop into place. If someone has put files there meanwhile, it goes beside."""
    try:
        check_replaceable(folder, bundles)
    except Refusal:
        return set_aside(staged, folder, "")
    flush(staged)
    if not folder.exists():
        return staged.rename(folder)
    staged.rename(shop / LEAVING)
    finish_publishing(folder, shop)
    return folder


def finish_publishing(folder: Path, shop: Path) -> None:
    """Swap the files, by renames alone. The folder itself stays, with its permissions and any shell that is in it.

    The old manifest goes first and the new one comes last, so a mix never looks like a bundle. If a run is stopped
    in between, the next one calls this, and it goes on.
    """

    def manifest_first(paths: Iterable[Path]) -> list[Path]:
        return sorted(paths, key=lambda path: path.name not in (bundle.MANIFEST, fleet.MANIFEST))

    folder.mkdir(exist_ok=True)
    if (shop / LEAVING).exists():
        (shop / REPLACED).mkdir(exist_ok=True)
        for entry in manifest_first(entry for entry in folder.iterdir() if not stays(entry)):
            entry.rename(shop / REPLACED / entry.name)
        (shop / LEAVING).rename(shop / ARRIVING)
    for entry in reversed(manifest_first((shop / ARRIVING).iterdir())):
        entry.rename(folder / entry.name)
    shutil.rmtree(shop / REPLACED, ignore_errors=True)
    (shop / ARRIVING).rmdir()


def was_publishing(shop: Path) -> bool:
    return (shop / LEAVING).exists() or (shop / ARRIVING).exists()


def set_aside(staged: Path, folder: Path, suffix: str = f"-{UNFINISHED}") -> Path:
    """Keep work under a new name: beside the folder or, if the work was done inside it, there."""
    flush(staged)
    inside = staged.is_relative_to(folder)
    return staged.rename(unused(folder / UNFINISHED if inside else folder.with_name(folder.name + suffix)))
