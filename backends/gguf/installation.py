"""Finds llama.cpp's library, beside whichever of its programs is on PATH."""

import shutil
from dataclasses import dataclass
from pathlib import Path

PROGRAMS = ("llama-cli", "llama-completion", "llama-perplexity", "llama-server")
# From the programs' folder: a build tree, then conda's, Homebrew's and the distributions' layouts.
FOLDERS = (".", "../lib", "../lib64", "../lib/*-linux-gnu", "../lib/*-linux-gnu/llama")
LIBRARIES = ("libllama.so*", "libllama.dylib")
MISSING = (
    "llama.cpp was not found. Install it with `conda install -c conda-forge llama.cpp`, "
    "so that llama-cli is on PATH with libllama beside it"
)


@dataclass(frozen=True)
class Installation:
    programs: Path  # their folder
    library: Path


def find_llama_cpp() -> Installation | None:
    for program in filter(None, map(shutil.which, PROGRAMS)):
        programs = Path(program).resolve().parent
        found = [path for folder in FOLDERS for name in LIBRARIES for path in sorted(programs.glob(f"{folder}/{name}"))]
        if found:
            return Installation(programs, found[0].resolve())
    return None
