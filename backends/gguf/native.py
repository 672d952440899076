"""Calls llama.cpp's C interface. This runs in a child process, which holds one model and imports no torch.

The library's two structures of options gain fields with most releases. Their first fields have stayed in place, so
only those are named, and the rest is carried as the library's own defaults.
"""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int8, c_int32, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from runtime.system.errors import HalfbyteError

BATCH = 512  # the most tokens in one call
SPARE_WORDS = 128  # far more than either structure has


class ModelOptions(ctypes.Structure):
    _fields_ = (
        ("devices", c_void_p),
        ("buffer_overrides", c_void_p),
        ("gpu_layers", c_int32),
        ("split_mode", c_int32),
        ("rest", c_uint64 * SPARE_WORDS),
    )


class ContextOptions(ctypes.Structure):
    _fields_ = (
        ("context", c_uint32),
        ("batch", c_uint32),
        ("micro_batch", c_uint32),
        ("sequences", c_uint32),
        ("rest", c_uint64 * SPARE_WORDS),
    )


class Batch(ctypes.Structure):
    """Without positions and sequences, its tokens follow what the cache holds."""

    _fields_ = (
        ("count", c_int32),
        ("tokens", POINTER(c_int32)),
        ("embeddings", c_void_p),
        ("positions", c_void_p),
        ("sequence_counts", c_void_p),
        ("sequences", c_void_p),
        ("wants_logits", POINTER(c_int8)),
    )


# Each function's result, and then its arguments.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_backend_reg_count": (ctypes.c_size_t,),
    "ggml_backend_load_all_from_path": (None, c_char_p),
    "llama_backend_init": (None,),
    "llama_model_default_params": (ModelOptions,),
    "llama_context_default_params": (ContextOptions,),
    "llama_model_load_from_file": (c_void_p, c_char_p, ModelOptions),
    "llama_init_from_model": (c_void_p, c_void_p, ContextOptions),
    "llama_set_n_threads": (None, c_void_p, c_int32, c_int32),
    "llama_model_n_ctx_train": (c_int32, c_void_p),
    "llama_model_is_hybrid": (c_bool, c_void_p),
    "llama_model_chat_template": (c_char_p, c_void_p, c_char_p),
    "llama_model_get_vocab": (c_void_p, c_void_p),
    "llama_vocab_n_tokens": (c_int32, c_void_p),
    "llama_vocab_is_eog": (c_bool, c_void_p, c_int32),
    "llama_tokenize": (c_int32, c_void_p, c_char_p, c_int32, POINTER(c_int32), c_int32, c_bool, c_bool),
    "llama_token_to_piece": (c_int32, c_void_p, c_int32, c_char_p, c_int32, c_int32, c_bool),
    "llama_get_memory": (c_void_p, c_void_p),
    "llama_memory_clear": (None, c_void_p, c_bool),
    "llama_memory_seq_rm": (c_bool, c_void_p, c_int32, c_int32, c_int32),
    "llama_decode": (c_int32, c_void_p, Batch),
    "llama_get_logits_ith": (c_void_p, c_void_p, c_int32),
}


def open_library(path: Path, programs: Path) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
        for name, (result, *arguments) in SIGNATURES.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise HalfbyteError(f"This llama.cpp cannot be used: {error}.") from error
    for folder in (path.parent, programs):  # some builds keep even the CPU's kernels in plug-ins
        if not library.ggml_backend_reg_count():
            library.ggml_backend_load_all_from_path(bytes(folder))
    library.llama_backend_init()
    return library


class Session:
    """A model on the CPU, with a cache for the context that its file states."""

    def __init__(self, library: ctypes.CDLL, path: Path, threads: int) -> None:
        self.library, self.held = library, 0
        model_options = library.llama_model_default_params()
        model_options.gpu_layers = 0
        self.model = library.llama_model_load_from_file(bytes(path), model_options)
        if not self.model:
            raise HalfbyteError(f"llama.cpp cannot load {path.name}. It may be older than the model's architecture.")
        self.length = library.llama_model_n_ctx_train(self.model)
        options = library.llama_context_default_params()
        options.context, options.batch, options.micro_batch = self.length, BATCH, BATCH
        self.context = library.llama_init_from_model(self.model, options)
        if not self.context:
            raise HalfbyteError(f"llama.cpp cannot make a context of {self.length} tokens.")
        library.llama_set_n_threads(self.context, threads, threads)
        self.vocabulary = library.llama_model_get_vocab(self.model)
        self.size = library.llama_vocab_n_tokens(self.vocabulary)

    def rewind(self, position: int) -> None:
        memory = self.library.llama_get_memory(self.context)
        if position == 0:
            self.library.llama_memory_clear(memory, True)
        elif position < self.held and not self.library.llama_memory_seq_rm(memory, 0, position, -1):
            raise HalfbyteError(f"llama.cpp cannot go back to position {position}.")
        self.held = position

    def decode(self, tokens: Sequence[int], rows: int) -> list[bytes]:
        """The float32 logits of the last `rows` tokens."""
        count = len(tokens)
        wanted = (c_int8 * count)(*(index >= count - rows for index in range(count)))
        batch = Batch(count=count, tokens=(c_int32 * count)(*tokens), wants_logits=wanted)
        if status := self.library.llama_decode(self.context, batch):
            raise HalfbyteError(f"llama.cpp failed at position {self.held}, with status {status}.")
        self.held += count
        places = (self.library.llama_get_logits_ith(self.context, index) for index in range(count - rows, count))
        return [ctypes.string_at(place, self.size * ctypes.sizeof(c_float)) for place in places]

    def encode(self, text: str, adds_bos: bool) -> list[int]:
        """Given no room, the library answers with the negative of what it needs."""
        data = text.encode()
        count = -self.library.llama_tokenize(self.vocabulary, data, len(data), None, 0, adds_bos, True)
        ids = (c_int32 * count)()
        self.library.llama_tokenize(self.vocabulary, data, len(data), ids, count, adds_bos, True)
        return list(ids)

    def piece(self, token: int) -> bytes:
        length = -self.library.llama_token_to_piece(self.vocabulary, token, None, 0, 0, True)
        room = ctypes.create_string_buffer(length)
        self.library.llama_token_to_piece(self.vocabulary, token, room, length, 0, True)
        return room.raw


session: Session


def start(library: Path, programs: Path, path: Path, threads: int) -> tuple[int, bool]:
    """The context's length, and whether the model has a recurrent state."""
    global session
    session = Session(open_library(library, programs), path, threads)
    return session.length, session.library.llama_model_is_hybrid(session.model)


def run(position: int, tokens: Sequence[int], last_only: bool) -> bytearray:
    session.rewind(position)
    logits = []
    for at in range(0, len(tokens), BATCH):
        piece = tokens[at : at + BATCH]
        logits += session.decode(piece, 1 if last_only else len(piece))
    return bytearray().join(logits[-1:] if last_only else logits)


def read_text(texts: Sequence[tuple[str, bool]], answers: Sequence[Sequence[int]]) -> dict[str, Any]:
    """The fields of a `TextReading`. Each text comes with whether it asks for BOS."""
    library = session.library
    template = library.llama_model_chat_template(session.model, None)
    return {
        "ids": [session.encode(text, adds_bos) for text, adds_bos in texts],
        "streamed": [b"".join(map(session.piece, ids)).decode(errors="replace") for ids in answers],
        "stops": [token for token in range(session.size) if library.llama_vocab_is_eog(session.vocabulary, token)],
        "template": template and template.decode(),
    }
