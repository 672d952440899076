"""A model's tokenizer, with its BOS rule, its stop tokens and its chat template."""

import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy as shallow_copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from runtime.system.errors import Refusal
from runtime.system.files import read_json, read_text, write_json
from runtime.tokenizer import chat_template, controls, pieces
from runtime.tokenizer.generation_config import listed_stops, sampling_defaults
from runtime.tokenizer.template_options import with_defaults

Message = dict[str, Any]
Tools = Sequence[dict[str, Any]] | None

SYSTEM: Message = {"role": "system", "content": "You are a helpful assistant."}  # for a template that demands one
QUESTION: Message = {"role": "user", "content": "What is two and two?"}
ANSWER: Message = {"role": "assistant", "content": "It is 4"}

# Where no settings say which tokens start and stop a text, they are known by name.
STARTS = ("<|begin_of_text|>", "<s>", "<bos>")
STOPS = ("<|end_of_text|>", "</s>", "<eos>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>")

# Only these keys of tokenizer_config.json are read. Others can hold paths, access tokens, or the names of code to run.
SETTINGS = {
    *("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token"),
    *("added_tokens_decoder", "additional_special_tokens", "extra_special_tokens"),
    *("add_bos_token", "add_eos_token", "add_prefix_space", "legacy"),
    *("chat_template", "model_max_length", "tokenizer_class"),
}
TEXT_FILES = ("tokenizer.json", "vocab.json", "merges.txt", "added_tokens.json")
TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


def in_parts(message: Message) -> Message:
    text = message.get("content")
    return message | {"content": [{"type": "text", "text": text}]} if isinstance(text, str) else message


@dataclass(frozen=True)
class Tokenizer:
    backend: Any  # a Transformers tokenizer
    stop_ids: tuple[int, ...]
    sentencepiece: bytes | None = None  # the model's tokenizer.model, which is saved with it
    rows: int = sys.maxsize  # of the model's embedding; an added token may have none, as Gemma 3's image token
    sampling: Mapping[str, Any] = field(default_factory=dict)  # as its generation_config.json has it, for the app

    def __post_init__(self) -> None:
        # A model cannot choose an id that it has no row for, such as the -1 that some configs give for "none".
        stops = dict.fromkeys(stop for stop in self.stop_ids if 0 <= stop < self.rows)
        object.__setattr__(self, "stop_ids", tuple(stops))

    @cached_property
    def size(self) -> int:
        """How many of the model's rows may be chosen: up to the last token or stop id."""
        return min(max([*self.backend.get_vocab().values(), *self.stop_ids]) + 1, self.rows)

    def __len__(self) -> int:
        return self.size

    @property
    def prefix(self) -> list[int]:
        """BOS, if this tokenizer starts a text with it."""
        bos = self.backend.bos_token_id
        return [bos] if self.backend("a").input_ids[:1] == [bos] else []

    @property
    def can_chat(self) -> bool:
        return bool(self.backend.chat_template)

    def has_vocabulary_of(self, other: Tokenizer) -> bool:
        """Two models that are compared get the same ids, which must stand for the same tokens."""
        return self.backend.get_vocab() == other.backend.get_vocab()

    def encode(self, text: str) -> list[int]:
        """The ids of the text alone, without BOS."""
        backend = self.backend_for_marks if controls.MARK in text else self.backend
        ids = backend(text, add_special_tokens=False, verbose=False).input_ids
        if max(ids, default=0) >= self.rows:
            raise Refusal(f"The text holds {self.backend.decode(max(ids))}, a token that the model has no row for.")
        return ids

    @cached_property
    def drops_first_space(self) -> bool:
        """SentencePiece starts each word with a space, and leaves out that of a text's first."""
        first, both = self.encode("a"), self.encode("a b")
        return self.decode(both) == "a b" and self.decode(both[len(first) :]) == "b"

    @cached_property
    def backend_for_marks(self) -> Any:
        return controls.cutting_at_marks(self.backend)

    @cached_property
    def special_names(self) -> list[str]:
        """Of the control tokens that only a template may write."""
        added = self.backend.added_tokens_decoder.items()
        return controls.markable(token.content for index, token in added if token.special or index in self.stop_ids)

    @cached_property
    def markup_names(self) -> list[str]:
        """Of those that the template knows, and that an answer or a system prompt may hold too, such as <think>."""
        added, template = self.backend.added_tokens_decoder.values(), str(self.backend.chat_template)
        names = controls.markable(token.content for token in added if token.content in template)
        return [name for name in names if name not in self.special_names]

    def escape_special(self, text: str) -> str:
        return controls.with_marks(text, self.special_names)

    def escape_message(self, text: str) -> str:
        """A user's words, in the form in which they encode as text, whatever they spell."""
        return controls.with_marks(self.escape_special(text), self.markup_names)

    def template(self, tools: Tools = None) -> str:
        templates = self.backend.chat_template
        if not templates:
            raise Refusal("This model has no chat template. Give it plain text instead.")
        if not isinstance(templates, dict):
            return templates
        if tools and "tool_use" in templates:
            return templates["tool_use"]
        if "default" not in templates:
            raise Refusal(
                f"The model's chat templates are {sorted(templates)}, and none is the default. "
                "Put the one to use in its folder as chat_template.jinja."
            )
        return templates["default"]

    def render_exactly(self, messages: Sequence[Message], ask: bool = True, tools: Tools = None) -> str:
        """These messages in the model's template; with `ask`, up to where its answer starts."""
        # Templates expect a missing key where OpenAI's format has null.
        present = [{key: value for key, value in message.items() if value is not None} for message in messages]
        return self.run_template(list(map(in_parts, present)) if self.takes_parts else present, ask, tools)

    def run_template(self, messages: Sequence[Message], ask: bool = True, tools: Tools = None) -> str:
        variables = {"messages": messages, "add_generation_prompt": ask, "tools": tools, "documents": None}
        return chat_template.render(self.template(tools), self.backend.special_tokens_map | variables)

    @cached_property
    def takes_parts(self) -> bool:
        """Some multimodal templates write a message only if its content is a list of parts."""

        def writes(message: Message) -> bool:
            try:
                return QUESTION["content"] in self.run_template([message])
            except chat_template.TemplateOverLimit:
                raise
            except Refusal:
                return False

        return "image" in str(self.backend.chat_template) and not writes(QUESTION) and writes(in_parts(QUESTION))

    def with_template_options(self, options: Mapping[str, Any]) -> Tokenizer:
        """A copy whose chat template has these defaults written into it, so that they go wherever it is saved."""
        if not options:
            return self
        backend = shallow_copy(self.backend)
        backend.chat_template = with_defaults(self.template(options.get("tools")), options)
        return replace(self, backend=backend)

    def render_chat(self, messages: Sequence[Message], ask: bool = True, tools: Tools = None) -> str:
        """The same, after a plain system message if the template takes no chat without one."""
        try:
            return self.render_exactly(messages, ask, tools)
        except chat_template.TemplateOverLimit:
            raise
        except Refusal:
            if messages and messages[0].get("role") != "system":
                with suppress(Refusal):
                    return self.render_exactly([SYSTEM, *messages], ask, tools)
            raise

    def encode_chat(self, messages: Sequence[Message], ask: bool = True, tools: Tools = None) -> list[int]:
        """A user's message that spells a control token stays text."""
        escaped = [
            message | {"content": self.escape_message(text)}
            if message.get("role") == "user" and isinstance(text := message.get("content"), str)
            else message
            for message in messages
        ]
        return self.encode(self.render_chat(escaped, ask, tools))

    def check_template(self) -> None:
        """Refuse a chat template that cannot render a plain question."""
        if self.can_chat:
            text = self.render_chat([QUESTION])
            self.encode(text)
            if QUESTION["content"].lower() not in text.lower():
                raise Refusal(
                    "The model's chat template leaves out the user's words. It must write each message's `content`."
                )

    def end_of_turn(self) -> int | None:
        """The added token that the template writes after an answer. Some write one only when another turn follows.

        It comes straight after the answer or, where the template wraps the answer in text, is the first special token.
        """
        added = self.backend.added_tokens_decoder
        for messages in ([QUESTION, ANSWER], [QUESTION, ANSWER, QUESTION]):
            with suppress(Refusal):  # plain text still works, and a chat is refused when one is asked for
                after = self.render_chat(messages, ask=False).partition(ANSWER["content"])[2]
                between = after.partition(QUESTION["content"])[0].lstrip()
                closing = [
                    (between.index(token.content), -len(token.content), index)
                    for index, token in added.items()
                    if between.startswith(token.content) or (token.special and token.content in between)
                ]
                if closing:
                    return min(closing)[-1]
        return None

    def decode(self, ids: Iterable[int]) -> str:
        return self.backend.decode(list(ids), skip_special_tokens=True)

    def save(self, folder: Path) -> None:
        """Write what Transformers needs to load this tokenizer, and nothing else of the source's settings."""
        from transformers import GenerationConfig

        folder.mkdir(parents=True, exist_ok=True)
        self.backend.backend_tokenizer.save(str(folder / "tokenizer.json"))
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",  # which takes tokenizer.json as it is
            "model_max_length": self.backend.model_max_length,
            "clean_up_tokenization_spaces": False,
            **self.backend.special_tokens_map,
        }
        write_json(folder / "tokenizer_config.json", settings)
        templates = self.backend.chat_template or {}
        for name, template in (templates if isinstance(templates, dict) else {"default": templates}).items():
            if name in TEMPLATE_FILES:
                (folder / TEMPLATE_FILES[name]).parent.mkdir(exist_ok=True)
                (folder / TEMPLATE_FILES[name]).write_text(template, encoding="utf-8")
        if self.sentencepiece:
            (folder / "tokenizer.model").write_bytes(pieces.without_training_paths(self.sentencepiece))
        ends = {"bos_token_id": self.backend.bos_token_id, "eos_token_id": list(self.stop_ids) or None}
        GenerationConfig(**ends, **self.sampling).save_pretrained(folder)


def read_settings(path: Path, template: str = "") -> dict[str, Any]:
    """The known keys of a settings file, and any other special token that the chat template names."""
    settings = read_json(path)
    template += str(settings.get("chat_template"))
    return {
        key: value for key, value in settings.items() if key in SETTINGS or (key.endswith("_token") and key in template)
    }


def copy_for_transformers(folder: Path, copy: Path) -> None:
    """Transformers keeps a byte order mark as text, and every key of the settings, so it gets a copy without them."""
    for name in (*TEXT_FILES, *TEMPLATE_FILES.values()):
        if (folder / name).exists():
            (copy / name).parent.mkdir(exist_ok=True)
            (copy / name).write_text(read_text(folder / name), encoding="utf-8")
    if (folder / "chat_template.json").exists() and not (copy / "chat_template.jinja").exists():  # a processor's
        template = str(read_json(folder / "chat_template.json").get("chat_template") or "")
        (copy / "chat_template.jinja").write_text(template, encoding="utf-8")
    template = read_text(copy / "chat_template.jinja") if (copy / "chat_template.jinja").exists() else ""
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        if (folder / name).exists():
            write_json(copy / name, read_settings(folder / name, template))
    if (folder / "tokenizer.model").exists():
        (copy / "tokenizer.model").symlink_to((folder / "tokenizer.model").resolve())
    if (folder / "config.json").exists() and not (folder / "tokenizer.json").exists():
        write_json(copy / "config.json", {"model_type": read_json(folder / "config.json").get("model_type")})


def open_backend(folder: Path) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    # The class that the settings name would rebuild the tokenizer by its own rules, and can give other ids.
    reader = PreTrainedTokenizerFast if (folder / "tokenizer.json").exists() else AutoTokenizer
    with tempfile.TemporaryDirectory(prefix="halfbyte-") as copy:
        copy_for_transformers(folder, Path(copy))
        try:
            if reader is AutoTokenizer and (folder / "tokenizer.model").exists():
                backend = pieces.convert(reader, Path(copy), folder / "tokenizer.model")
            else:
                backend = reader.from_pretrained(copy, trust_remote_code=False)
        except Refusal:
            raise
        except Exception as error:  # the Rust library raises bare Exceptions
            cause = str(error).strip().partition("\n")[0].replace(copy, str(folder))
            raise Refusal(f"Cannot read the tokenizer in {folder}: {cause}") from error
    # Those classes also supply the usual tokens where the settings leave them out.
    for key, names in (("bos_token", STARTS), ("eos_token", STOPS)):
        added = [name for name in names if name in backend.added_tokens_encoder]
        if added and key not in backend.init_kwargs:
            setattr(backend, key, added[0])
    return backend


def load_tokenizer(folder: Path) -> Tokenizer:
    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise Refusal(f"{folder} has no tokenizer. Put the model's tokenizer.json there.")
    backend = open_backend(folder)
    # A chat model often ends its turn with a token that only one of these files lists, or only its template writes.
    stops = [] if backend.eos_token_id is None else [backend.eos_token_id]
    stops += listed_stops(folder / "config.json") + listed_stops(folder / "generation_config.json")
    native = (folder / "tokenizer.model").read_bytes() if (folder / "tokenizer.model").exists() else None
    tokenizer = Tokenizer(backend, tuple(stops), native, sampling=sampling_defaults(folder / "generation_config.json"))
    end_of_turn = tokenizer.end_of_turn()
    return tokenizer if end_of_turn is None else replace(tokenizer, stop_ids=(*stops, end_of_turn))
