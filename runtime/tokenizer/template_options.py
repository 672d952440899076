"""Options for a chat template, such as Qwen's `enable_thinking` or a list of `tools`.

They are written into the template as its defaults. So the check, the saved checkpoint and any app that renders the
shipped template all get the same prompt.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runtime.system.errors import Refusal
from runtime.system.files import read_text

FLAG = "--chat_template_kwargs"
HELP = """options for the chat template: a JSON object, as in '{"enable_thinking": false}', or a .json file of one"""
RESERVED = ("messages", "add_generation_prompt")


def read_options(given: str | None) -> dict[str, Any]:
    if given is None:
        return {}
    text = given if given.lstrip().startswith(("{", "[")) else read_text(Path(given).expanduser())
    try:
        options = json.loads(text)
        json.dumps(options, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{FLAG} is not valid JSON: {error}.") from error
    if not isinstance(options, dict):
        raise Refusal(f"""{FLAG} must be a JSON object, as in '{{"tools": [...]}}'.""")
    return options


def with_defaults(template: str, options: Mapping[str, Any]) -> str:
    """An option that the template never reads is refused, since it is most likely misspelt."""
    lines = []
    for name, value in options.items():
        if name in RESERVED or not (name.isidentifier() and re.search(rf"\b{name}\b", template)):
            raise Refusal(f"The model's chat template has no option {name!r}. Drop it from {FLAG}.")
        # Jinja reads Python's form of a JSON value as that value, whatever its strings hold.
        lines.append(f"{{% if {name} is not defined or {name} is none %}}{{% set {name} = {value!r} %}}{{% endif %}}\n")
    return "".join(lines) + template
