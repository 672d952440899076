"""The languages that Halfbyte has its own texts in, to calibrate on and to check on."""

import re
from collections.abc import Iterable

from runtime.system.errors import Refusal

ENGLISH = "en"

# By ISO 639-1 code.
LANGUAGES = {
    ENGLISH: "English",
    "ar": "Arabic",
    "de": "German",
    "es": "Spanish",
    "fr": "French",
    "hi": "Hindi",
    "id": "Indonesian",
    "it": "Italian",
    "ja": "Japanese",
    "ko": "Korean",
    "nl": "Dutch",
    "pl": "Polish",
    "pt": "Portuguese",
    "ru": "Russian",
    "th": "Thai",
    "tr": "Turkish",
    "uk": "Ukrainian",
    "vi": "Vietnamese",
    "zh": "Chinese",
}
OTHER_NAMES = {"mandarin": "zh", "in": "id"}  # Android's locales long had "in" for Indonesian
CODES = {code: code for code in LANGUAGES} | {name.lower(): code for code, name in LANGUAGES.items()} | OTHER_NAMES
SEPARATORS = re.compile(r"[\s,;]+")
REGION = re.compile(r"[-_].*")  # and whatever else follows the language in a tag, as in zh-Hans-CN or de_DE.UTF-8


def parse_languages(given: Iterable[object]) -> tuple[str, ...]:
    """The sorted codes. Each item lists codes, regional tags or English names, in either case."""
    items = [str(item) for item in given]
    words = [word for item in items for word in SEPARATORS.split(item) if word]
    if items and not words:
        raise Refusal("--languages names no language. Write codes, as in --languages de,es,zh.")
    return tuple(sorted({language_code(word) for word in words}))


def language_code(word: str) -> str:
    code = CODES.get(REGION.sub("", word.lower()))
    if code is None:
        raise Refusal(
            f"--languages has no built-in text for {word!r}. It takes {', '.join(sorted(LANGUAGES))}.\n"
            "For another language, give text in it as --calibration_data, and other text in it as --text."
        )
    return code
