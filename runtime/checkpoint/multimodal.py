"""Finds the text model inside a multimodal checkpoint. Its other parts are left out."""

import re
from collections.abc import Mapping
from typing import Any

from runtime.system.errors import Refusal

# In each of these, a text without images or sound goes through the text model alone.
WRAPPERS = ("gemma3", "gemma4", "qwen3_5", "mistral3", "smolvlm", "idefics3", "lfm2_vl")
# Releases of Transformers have stored the text model under each of these.
TEXT_MODEL = re.compile(r"^(language_model\.model|model\.language_model|model\.text_model)\.")
HEADS = ("lm_head.", "language_model.lm_head.")


def is_multimodal(settings: Mapping[str, Any]) -> bool:
    return settings.get("model_type") in WRAPPERS


def text_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The `config.json` of the text model by itself."""
    from transformers import CONFIG_MAPPING

    inner = settings.get("text_config")
    if not isinstance(inner, dict):
        raise Refusal(f"config.json must give text_config as an object, since it is of {settings['model_type']}.")
    usual = CONFIG_MAPPING[settings["model_type"]]()
    tied = settings.get("tie_word_embeddings", usual.tie_word_embeddings or inner.get("tie_word_embeddings", False))
    shared = {key: settings[key] for key in ("quantization_config",) if key in settings}
    return {"model_type": usual.text_config.model_type} | inner | shared | {"tie_word_embeddings": tied}


def text_name(name: str) -> str | None:
    """What the text model by itself calls a tensor. None for one of another part."""
    if name.startswith(HEADS):
        return name.removeprefix("language_model.")
    return TEXT_MODEL.sub("model.", name) if TEXT_MODEL.match(name) else None
