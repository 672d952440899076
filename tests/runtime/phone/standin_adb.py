"""Stands in for adb. The phone is the folder $PHONE, and its shell is this machine's `sh`.

phone.json there holds Android's properties, the serial, and the file to store where model.pte is pushed,
since the emulator cannot load the phone's build.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

phone = Path(os.environ["PHONE"])
settings = json.loads((phone / "phone.json").read_text())
arguments = sys.argv[1:]
serial, (verb, *words) = (arguments[1], arguments[2:]) if arguments[0] == "-s" else (None, arguments)
if not settings["serial"]:
    sys.exit("adb: no devices/emulators found")
if serial not in (None, settings["serial"]):
    sys.exit(f"adb: device '{serial}' not found")


def on_phone(text):
    return text.replace("/data/local/tmp", str(phone))


if verb == "push":
    for source in map(Path, words[:-1]):
        stored = settings["program"] if source.name == "model.pte" else source
        shutil.copyfile(stored, Path(on_phone(words[-1])) / source.name)
elif verb == "shell":
    cases = "".join(f"{name}) echo {value};; " for name, value in settings["properties"].items())
    line = on_phone(" ".join(words))  # as adb does, with no quoting of its own
    sys.exit(subprocess.run(["sh", "-c", f"getprop() {{ case $1 in {cases} esac; }}; {line}"], cwd=phone).returncode)
else:
    sys.exit(f"adb: unknown command {verb}")
