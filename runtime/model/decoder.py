"""The one decoder. Float, calibrating, quantized and traced models are this, with modules swapped.

Every arithmetic result passes through a `Tap`, because the HTP stores each in fixed point.
Shapes: B batch, N new tokens, T past and new tokens.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from runtime.model import masks
from runtime.model.attention import Attention
from runtime.model.block import Block, BlockState
from runtime.model.config import ModelConfig
from runtime.model.layer_inputs import LayerInputs
from runtime.model.layers import Embedding, Linear, Scale, SoftCap
from runtime.model.mixer import Mixer, State
from runtime.model.norm import RMSNorm
from runtime.model.positions import PositionInputs, RotaryTables, SharedCache
from runtime.model.recurrence import Recurrent
from runtime.model.sinks import TokenGain
from runtime.quantized.taps import Role, Tap


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig, context: int) -> None:
        """`context` is the longest text that its rotary tables, and any static activation ranges, hold for."""
        super().__init__()
        self.config, self.context = config, context
        self.embed_tokens = Embedding(config.vocab_size, config.dim)
        self.embed_scale = nn.Identity() if config.embedding_scale == 1 else Scale(config.embedding_scale, config.dim)
        self.layer_inputs = None
        if width := config.layer_input_width:
            self.layer_inputs = LayerInputs(config.vocab_size, config.dim, config.n_layers, width, config.norm_eps)
        self.positions = RotaryTables(config.rope, config.attention_scale, context)
        self.local_positions = (
            RotaryTables(config.local_rope, config.attention_scale, context) if config.window else None
        )
        self.window_mask = Tap(Role.MASK) if config.window else None
        self.layers = nn.ModuleList(Block(block, config.dim, config.norm_eps) for block in config.blocks)
        self.norm = RMSNorm(config.dim, config.norm_eps)
        self.lm_head = Linear(
            config.dim, config.vocab_size, False, Role.ACTIVATION if config.logit_cap else Role.LOGITS
        )
        self.cap = SoftCap(config.logit_cap) if config.logit_cap else nn.Identity()
        self.padding: nn.Module = nn.Identity()

    @property
    def blocks(self) -> Iterator[Block]:
        return (block for block in self.layers if isinstance(block, Block))

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    @property
    def delicate_layers(self) -> set[Linear]:
        return {getattr(mixer, name) for mixer in self.all_mixers for name in mixer.delicate_names}

    @property
    def all_mixers(self) -> list[Mixer]:
        return [branch.mixer for block in self.blocks for branch in block.branches]

    def mixers[T](self, kind: type[T]) -> list[T]:
        """Those of one kind, from first to last."""
        return [mixer for mixer in self.all_mixers if isinstance(mixer, kind)]

    @property
    def cache_owners(self) -> list[Attention]:
        """The attentions that have keys and values of their own."""
        return [attention for attention in self.mixers(Attention) if not attention.config.borrows]

    def cache_owner(self, attention: Attention) -> Attention:
        if not attention.config.borrows:
            return attention
        return next(x for x in self.cache_owners if x.config.lends and x.config.window == attention.config.window)

    @property
    def rewinds(self) -> bool:
        """Whether its state can go back to an earlier token."""
        return all(mixer.rewinds or mixer.new_state(1) is None for mixer in self.all_mixers)

    @property
    def recurrent_parts(self) -> list[Recurrent]:
        return [part for block in self.blocks for _, part in block.recurrent_parts]

    def new_state(self, capacity: int) -> list[dict[str, State]]:
        """For each block, the empty states of its mixers."""
        return [block.new_state(capacity) for block in self.blocks]

    def state_size(self, tokens: int) -> int:
        """How many numbers its state holds after that many tokens."""
        return sum(mixer.state_size(tokens) for mixer in self.all_mixers)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embed_scale(self.embed_tokens(tokens))

    def look_up_positions(
        self, positions: Tensor, mask: Tensor, window_mask: Tensor | None = None
    ) -> list[PositionInputs]:
        """Those of blocks that see everything; then, if the model has a sliding window, those of its local blocks."""
        full = self.positions(positions, mask)
        if self.local_positions is None or self.window_mask is None:
            return [full]
        narrowed = full.mask if window_mask is None else full.mask + self.window_mask(window_mask)
        return [full, self.local_positions(positions, narrowed)]

    def for_each_block[T](self, kinds: Sequence[T]) -> list[T]:
        """Deals out the one or two things that stand in the order of `look_up_positions`."""
        return [kinds[1] if block.local else kinds[0] for block in self.config.blocks]

    def causal_positions(self, queries: Tensor, keys: Tensor, pads: Tensor | None = None) -> list[PositionInputs]:
        """As `look_up_positions`, for new tokens in the slots `queries` [N] of a cache whose slots are `keys` [T].

        With `pads`, row i of the batch opens with `pads[i]` slots of filler, and its positions count from after them.
        """
        visible, positions = masks.causal(queries, keys)[None, None], queries[None]
        if pads is not None:  # filler sees only itself, and nothing else sees filler
            real = keys >= pads[:, None, None, None]
            visible = visible & (real | (keys == queries[:, None]))
            positions = (positions - pads[:, None]).clamp_min(0)
        window = self.config.window
        window_mask = masks.additive(masks.recent(queries, keys, window))[None, None] if window else None
        dtype = self.norm.weight.dtype
        if torch.is_autocast_enabled(queries.device.type):
            dtype = torch.get_autocast_dtype(queries.device.type)
        kinds = self.look_up_positions(positions, masks.additive(visible), window_mask)
        return [PositionInputs.of(part.to(dtype) for part in kind.tables) for kind in kinds]

    def enter(self, tokens: Tensor, start: int = 0, pads: Tensor | None = None) -> tuple[Tensor, list[PositionInputs]]:
        """The stream before the first block, and each block's inputs, for tokens [B, N] that follow `start` others."""
        slots = torch.arange(start + tokens.shape[1], device=self.device)
        x = self.embed(tokens)
        return x, self.block_inputs(tokens, x, self.causal_positions(slots[start:], slots, pads))

    def block_inputs(self, tokens: Tensor, embedded: Tensor, kinds: Sequence[PositionInputs]) -> list[PositionInputs]:
        if self.config.shares_caches:
            kinds = [kind._replace(shared=SharedCache()) for kind in kinds]
        inputs = self.for_each_block(kinds)
        if self.layer_inputs is None:
            return inputs
        own = self.layer_inputs(self.layer_inputs.table(tokens), embedded)
        return [each._replace(layer_input=x) for each, x in zip(inputs, own, strict=True)]

    def hidden(
        self, tokens: Tensor, start: int = 0, state: Sequence[BlockState] | None = None, pads: Tensor | None = None
    ) -> Tensor:
        """The residual stream [B, N, dim] after the last block."""
        (x, inputs), gain = self.enter(tokens, start, pads), TokenGain()
        for index, positions in enumerate(inputs):
            x = self.layers[index](x, positions, state[index] if state else None, gain)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self.padding(self.cap(self.lm_head(self.norm(hidden))))

    def forward(self, tokens: Tensor, start: int = 0, state: Sequence[BlockState] | None = None) -> Tensor:
        """Logits [B, N, vocabulary] for tokens [B, N]."""
        return self.logits(self.hidden(tokens, start, state))
