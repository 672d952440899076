"""Runs the compiled program, and compares it with the eager model that was checked."""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from backends.script import Call, Run, window_edges
from eval.metrics import divergence, surprise
from eval.text import BUILT_IN
from runtime.engines.engine import Engine, ProgramEngine
from runtime.engines.pytorch.eager import EagerEngine
from runtime.model.decoder import Decoder
from runtime.model.model import Model
from runtime.records.verification import Verification
from runtime.system.files import read_text
from runtime.system.progress import track
from runtime.tokenizer.tokenizer import Tokenizer

TOLERANCE = 0.02  # mean KL from the eager model, in nats per token, in every stretch of the run
STRETCH = 32  # tokens: few enough that a fault in some is not averaged away, and enough that rounding noise is
LEAD = 64  # tokens of real text before each position that is compared
LOGIT_ROWS = 128  # computed at once in eager mode


class EagerReading:
    """An eager model that has read the whole text. It keeps hidden states, which are far smaller than logits."""

    def __init__(self, decoder: Decoder, tokens: Sequence[int], wanted: Iterable[int]) -> None:
        self.engine, self.hidden, wanted = EagerEngine(decoder), dict[int, Tensor](), set(wanted)
        for start, states in self.engine.hidden_states(tokens):
            self.hidden |= {at: state.clone() for at, state in enumerate(states, start) if at in wanted}

    @torch.no_grad()
    def logits(self, positions: Sequence[int]) -> Tensor:
        return self.engine.decoder.logits(torch.stack([self.hidden[at] for at in positions])[None])[0].float().cpu()


def verify(
    model: Model, runs: Sequence[Run], tokens: list[int], ran: str, reference: Model | None = None
) -> Verification:
    """`tokens` fill the context, and have one more, to be predicted. The reference only adds its perplexity."""
    vocabulary, context = len(model.tokenizer), model.decoder.context
    rows = [(call.part, position) for run in runs for call in run.calls for position in call.compared]
    positions = [position for _, position in rows]
    targets = torch.tensor(tokens[1:])
    errors, agreed, losses = list[float](), 0, defaultdict[str, float](float)
    window_faults: list[str] = []

    eager = EagerReading(model.decoder, tokens[:context], positions)
    for run in runs:
        outputs, faults = perform(run, eager.engine)
        window_faults += faults
        for logits in outputs[:, :vocabulary].split(LOGIT_ROWS):
            here = positions[len(errors) : len(errors) + len(logits)]
            expected = eager.logits(here)[:, :vocabulary]
            errors += divergence(expected, logits).tolist()
            agreed += int((expected.argmax(-1) == logits.argmax(-1)).sum())
            losses["eager"] += surprise(expected, targets[here]).item()
            losses["compiled"] += surprise(logits, targets[here]).item()
    del eager  # its cache
    if reference:
        exact = EagerReading(reference.decoder, tokens[:context], positions)
        for at in range(0, len(positions), LOGIT_ROWS):
            here = positions[at : at + LOGIT_ROWS]
            losses["float"] += surprise(exact.logits(here)[:, :vocabulary], targets[here]).item()

    by_part = defaultdict(list)
    for (part, _), error in zip(rows, errors, strict=True):
        by_part[part].append(error)
    return Verification(
        ran,
        {part: worst_stretch(part_errors) for part, part_errors in by_part.items()},
        agreed / len(rows),
        TOLERANCE,
        len(rows),
        {name: torch.tensor(loss / len(rows), dtype=torch.float64).exp().item() for name, loss in losses.items()},
        context=context,
        last_position=min(max(call.end for call in run.calls) for run in runs) - 1,
        window_edges=window_edges(model.decoder),
        wrong_window=next(iter(window_faults), None),
    )


def perform(run: Run, eager: EagerEngine) -> tuple[Tensor, list[str]]:
    """The logits of the compared positions, and what was wrong with the window.

    `eager` has read the text, and supplies what the calls leave out.
    """
    engine, outputs, faults = run.engine(), [], list[str]()
    for call in track(run.calls):
        trials = window_trials(call, eager.decoder)
        if trials and engine.position >= call.start:  # so that it is filled, which brings an in-place cache in reach
            engine.rewind(call.start - 1)
        outputs.append(make(call, engine, eager))
        for slots, visible in trials:
            if fault := try_window(call, engine, eager, outputs[-1], slots, visible):
                faults.append(fault)
    return torch.cat(outputs).cpu(), faults


def try_window(
    call: Call, engine: Engine, eager: EagerEngine, logits: Tensor, slots: range, visible: bool
) -> str | None:
    """Repeat a call that gave these logits, with some slots disturbed in the layers that have a window."""
    assert isinstance(engine, ProgramEngine)
    layers = [index for index, (attention, _) in enumerate(eager.kv_caches()) if attention.config.window]
    with engine.disturbed(layers, slots):
        seen = not torch.equal(make(call, engine, eager), logits)
    if seen == visible:
        return None
    if not torch.equal(make(call, engine, eager), logits):
        return f"The compiled program gives other logits each time that it is called in {call.part}."
    wrong = f"does not see position {slots.start}" if visible else f"sees further back than {slots.stop}"
    return f"The compiled program's window is not the model's: in {call.part}, position {call.start} {wrong}."


def make(call: Call, engine: Engine, eager: EagerEngine) -> Tensor:
    engine.seek(call.start, eager)
    engine.forced_method = call.method
    tokens = eager.held[call.start : call.end]
    return engine.read(tokens)[None] if call.last_only else engine.feed(tokens)


def window_trials(call: Call, decoder: Decoder) -> list[tuple[range, bool]]:
    """Slots to disturb, and whether the call should see them. A window that is off by one hardly moves the KL."""
    trials = []
    for window in window_edges(decoder):
        oldest = call.start - window + 1
        if call.tries_oldest and 0 < oldest < call.start:
            trials.append((range(oldest, oldest + 1), True))
        if call.tries_hidden and oldest > 0:  # last, since it leaves the call's own entries as they should be
            trials.append((range(oldest), False))
    return trials


def worst_stretch(errors: list[float]) -> float:
    """The largest mean among equal stretches of about STRETCH tokens. NaN if any is."""
    stretches = torch.tensor(errors).tensor_split(math.ceil(len(errors) / STRETCH))
    return torch.stack([stretch.mean() for stretch in stretches]).max().item()


def own_noise(model: Model, found: Verification, runs: Sequence[Run], tokens: list[int]) -> str | None:
    """Says so if the eager model is about as far from itself. Coarse rounding magnifies the order of a sum."""
    failed = found.mismatches()
    plain = partial(replace, tries_hidden=False, tries_oldest=False)
    calls = [[plain(call) for call in run.calls if call.part in failed] for run in runs]
    in_eager = [Run(lambda: EagerEngine(model.decoder), chosen) for chosen in calls if chosen]
    own = verify(model, in_eager, tokens, found.ran).kl
    if not 2 * max(own.values()) >= max(found.kl[part] for part in failed):
        return None
    return (
        f"The eager model differs from itself by {max(own.values()):.4f} when it reads the text in the same calls, "
        "so its activations are too coarse to prove a match.\n"
        "Quantize the float model with --effort quick or above, whose transforms even them out."
    )


def script_text(tokenizer: Tokenizer, context: int, calls: Iterable[Call]) -> list[int]:
    """Tokens for the whole context, and one more. No passage comes twice, since a model would only copy it.

    Where the built-in text is too short, it goes to the compared positions, and its words in random order to the rest.
    """
    text, rng, length = read_text(BUILT_IN), random.Random(0), context + 1
    supply, words = tokenizer.prefix + tokenizer.encode(text), text.split()
    if len(supply) >= length:
        return supply[:length]
    while len(supply) < length:
        supply += tokenizer.encode(" " + " ".join(rng.sample(words, len(words))))
    scored = {at for call in calls for at in range(call.compared.start - LEAD, call.end + 1)}
    order = sorted(range(length), key=lambda position: position not in scored)
    placed = dict(zip(order, supply, strict=False))
    return [placed[position] for position in range(length)]
