"""Generates text from any engine."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from runtime.decoding import beams
from runtime.decoding.sampling import GREEDY, Sampler, Sampling
from runtime.decoding.tree_drafts import TreeDrafter
from runtime.engines.engine import Engine, Tree
from runtime.system.errors import Refusal
from runtime.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class Decoding:
    sampling: Sampling = GREEDY
    beams: int = 1
    speculate: bool = True  # where the engine says that it pays

    def __post_init__(self) -> None:
        if self.beams > 1 and self.sampling.temperature:
            raise Refusal("Beam search draws nothing. Drop --num_beams, or --temperature, --top_k and --top_p.")
        if self.beams > 1 and self.sampling.repetition_penalty != 1:
            raise Refusal("Beam search takes no penalty. Drop --num_beams or --repetition_penalty.")


DEFAULT = Decoding()


def check_prompt(prompt: Sequence[int], context: int, held: int = 0) -> None:
    if not prompt:
        raise Refusal("The prompt is empty.")
    if held + len(prompt) > context:
        raise Refusal(f"The prompt has {held + len(prompt)} tokens, but the context holds {context}. Shorten it.")


def generate(
    engine: Engine, tokenizer: Tokenizer, prompt: Sequence[int], limit: int, decoding: Decoding = DEFAULT
) -> Iterator[int]:
    """Tokens after the prompt, until a stop token, `limit` of them, or a full context.

    A draft only saves calls. Each token is still chosen from its own logits, so the text is the same without one.
    """
    check_prompt(prompt, engine.context, engine.position)
    logits, vocabulary, stops = engine.read(prompt)[None], len(tokenizer), tokenizer.stop_ids
    left = min(limit, engine.context - engine.position + 1)  # the last token need not be read
    if left < 1:
        return
    if decoding.beams > 1:
        yield from beams.search(engine, logits[0], decoding.beams, left, vocabulary, stops)
        return
    sampler = Sampler(decoding.sampling, engine.held)
    pays = decoding.speculate and engine.draft_cost < 1
    drafter = TreeDrafter(engine.drafts, engine.held, engine.draft_cost) if pays else None
    chosen = [sampler.choose(logits[0, :vocabulary])]
    while True:
        for token in chosen:
            if token in stops:
                return
            yield token
        if not (left := left - len(chosen)):
            return
        tree = drafter.draft(token, engine.tree_width, left - 1) if drafter else Tree.chain([token])
        logits, path, chosen = engine.try_tree(tree)[:, :vocabulary], [], []
        node: int | None = 0
        while node is not None:  # down the tree, for as long as it holds the token that is chosen
            path.append(node)
            chosen.append(sampler.choose(logits[node]))
            node = None if chosen[-1] in stops else tree.child(node, chosen[-1])
        engine.keep(tree, path)
        if drafter:
            drafter.review(logits, path)


def stream(tokenizer: Tokenizer, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """Text as it becomes final: a character that spans tokens is held back until it is whole."""
    from tokenizers.decoders import DecodeStream

    decoder, backend = DecodeStream(list(prompt), skip_special_tokens=True), tokenizer.backend.backend_tokenizer
    held: list[int] = []
    for token in tokens:
        held.append(token)
        try:
            text = decoder.step(backend, token)
        except Exception:  # a stray byte spoiled a run of byte tokens whose start was printed. The Rust error is bare
            text, decoder = tokenizer.decode(held), DecodeStream([token], skip_special_tokens=True)
        if text:
            held.clear()
            yield text
    if rest := tokenizer.decode(held):  # bytes that never became a character
        yield rest
