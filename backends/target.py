"""What the pipeline asks of a backend."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from runtime.model.decoder import Decoder
from runtime.model.model import Model
from runtime.quantized.weights import Grid

Constant = bool | int | float | list[int]
Calls = Sequence[tuple[int, int]]  # the first and the end position of each call of a program


class Target(Protocol):
    """A backend, set up for one phone."""

    @property
    def name(self) -> str: ...

    @property
    def dynamic(self) -> bool:
        """Whether it rounds activations token by token. If not, each needs a static range."""

    def weight_grid(self, bits: int, group_size: int | None) -> Grid:
        """The grid that a linear layer really runs on."""

    def runs(self, grid: Grid, embedding: bool = False) -> bool: ...

    def require(self, decoder: Decoder, grids: Mapping[str, Grid]) -> None:
        """Refuse, before any work, a model that could not be lowered on these grids."""

    def chunk(self, context: int) -> int | None:
        """The most tokens in a prefill call, which a sliding window may lower; None if any number will do."""

    def build(self, model: Model) -> object:
        """Trace the model and build its graphs, without compiling them."""

    def lower(self, model: Model, folder: Path, for_host: bool) -> dict[str, Any]:
        """Write the phone's file and, if asked, what this machine needs to run it. Returns the manifest's `target`."""

    def locate(self, model: Model, tokens: list[int], calls: Calls) -> str | None:
        """Where the compiled program first parts from the eager model, if the backend can tell."""


def text_runner_constants(model: Model, dynamic: bool) -> dict[str, Constant]:
    """What ExecuTorch's `TextLLMRunner` reads. It feeds a program that is not dynamic one token at a time."""
    context, bos = model.decoder.context, model.tokenizer.backend.bos_token_id
    return {
        "get_max_seq_len": context,  # with less, it takes the cache for a ring, and runs past its end
        "get_max_context_len": context,
        "enable_dynamic_shape": dynamic,
        "use_kv_cache": True,
        "use_sdpa_with_kv_cache": dynamic,
        **({"get_eos_ids": list(model.tokenizer.stop_ids)} if model.tokenizer.stop_ids else {}),
        **({} if bos is None else {"get_bos_id": bos}),
    }
