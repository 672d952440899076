"""Compares the tokenizer, the stop tokens and the template that a program holds with those that were checked."""

from backends.target import TextReader
from export.checks.tokenizer import SAMPLES, Sample, stop_mismatch, text_mismatch, trials
from runtime.records.verification import ProgramText
from runtime.tokenizer.controls import MARK
from runtime.tokenizer.tokenizer import Tokenizer


def verify_text(tokenizer: Tokenizer, read: TextReader) -> ProgramText:
    tried = [trial for trial in trials(tokenizer) if MARK not in trial.text]  # only our own runners put in marks
    tried.append(Sample(SAMPLES[0], tokenizer.prefix + tokenizer.encode(SAMPLES[0]), asks_for_bos=True))
    reading = read([(trial.text, trial.asks_for_bos) for trial in tried], [trial.ids for trial in tried])

    mismatches = [text_mismatch(tokenizer, tried, reading), stop_mismatch(tokenizer, None, reading.stops)]
    if missed := [stop for stop in tokenizer.stop_ids if stop not in reading.stops]:
        mismatches.append(f"would not stop at token {missed[0]}")
    if reading.template != (tokenizer.template() if tokenizer.can_chat else None):
        mismatches.append("has another chat template")
    return ProgramText(len(tried), tuple(filter(None, mismatches)))
