"""Keeps the machine's paths out of what is published, and control codes out of what is printed."""

import re
from pathlib import PureWindowsPath

CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")  # all but the tab and the newline
FOLDERS = re.compile(r"(?<![\w.])(?:/|[A-Za-z]:\\)(?:[^/\\\n:'\"]*[^/\\\s:'\"][/\\])+")  # of an absolute path


def printable(text: str) -> str:
    """With control codes spelled out, since a terminal would obey them."""
    return CONTROL_CODES.sub(lambda code: code[0].encode("unicode_escape").decode(), text)


def last_name(path: object) -> str:
    """A file's or a folder's own name. Both kinds of slash count, since the path may be another machine's."""
    return printable(PureWindowsPath(str(path)).name)


def without_folders(message: str) -> str:
    """A library's message, with each absolute path cut to its last name."""
    return printable(FOLDERS.sub("", message))
