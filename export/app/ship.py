"""Gathers from a fleet's bundles only what apps download."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from runtime import bundle, fleet
from runtime.system.files import read_json, write_json

TEXT_FILES = ("generation_config.json", "chat_template.jinja")


def write_ship(folder: Path, targets: Mapping[str, Sequence[str]]) -> None:
    """`targets` has each bundle's folder and its chips, in the order in which the library should try them.

    The bundles' tokenizer files differ only in what a stock runner is told, so one serves all.
    """
    ship, programs = folder / fleet.SHIP, []
    ship.mkdir()
    for name, chips in targets.items():
        index = read_json(folder / name / bundle.INDEX)
        (program,) = index["programs"]
        file = program["file"] | {"name": name + Path(program["file"]["name"]).suffix}
        shutil.copyfile(folder / name / program["file"]["name"], ship / file["name"])
        programs += [program | {"soc": program["soc"] and chip, "file": file, "emulator": None} for chip in chips]
    for text_file in (index["tokenizer"]["name"], *TEXT_FILES):
        if (folder / name / text_file).exists():
            shutil.copyfile(folder / name / text_file, ship / text_file)
    write_json(ship / bundle.INDEX, index | {"programs": programs})
