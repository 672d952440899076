"""Times generation on any engine, through the same loop that users run."""

import resource
import statistics
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import psutil

from runtime.decoding.loop import Decoding, generate, stream
from runtime.engines.engine import Engine
from runtime.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class Timing:
    first_token_seconds: float
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    overhead: float  # the share of decoding that is spent outside the model
    tokens_per_call: float  # of the model, while decoding; above 1 only with drafts


def time_once(engine: Engine, tokenizer: Tokenizer, prompt: Sequence[int], count: int, decoding: Decoding) -> Timing:
    """Write `count` tokens from an empty cache. The first comes from the prompt's logits, so it is not decoding."""
    endless = replace(tokenizer, stop_ids=(), rows=len(tokenizer))
    len(endless)  # it counts its vocabulary once, which must not be timed
    engine.rewind()
    tokens = generate(engine, endless, prompt, count, decoding)
    began = time.perf_counter()
    first = next(tokens)
    prefilled, inside, calls = time.perf_counter(), engine.seconds, engine.decode_calls
    "".join(stream(endless, [first], tokens))
    prefill, decode = prefilled - began, time.perf_counter() - prefilled
    overhead, calls = 1 - (engine.seconds - inside) / decode, engine.decode_calls - calls
    return Timing(prefill, len(prompt) / prefill, (count - 1) / decode, overhead, (count - 1) / calls)


def median(timings: Sequence[Timing]) -> Timing:
    return Timing(*map(statistics.median, zip(*map(astuple, timings), strict=True)))


def peak_memory() -> int:
    """Bytes: the sum of the highest resident sizes of this process and of its living children."""
    if sys.platform != "linux":  # where no engine has a child
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(OSError, IndexError):  # it has just ended
            # getrusage would count a parent's peak again in each child.
            total += 1024 * int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0])
    return total
