"""What a bundle needs of a phone, as rows of a label and a value, and how such rows are printed."""

from collections.abc import Iterable, Iterator
from typing import Any

from rich.console import Console
from rich.table import Table

Rows = Iterator[tuple[str, str]]


def htp(target: dict[str, Any]) -> Rows:
    decode: dict[str, int] = next(iter(target["traffic"].values()), {})
    if {"floor", "read_total"} <= decode.keys():
        read, floor = decode["read_total"] / 1e6, decode["floor"] / 1e6
        yield "Read per token", f"{read:.1f} MB (compiler estimate; the weights and the cache are {floor:.1f})"
    if len(shards := target.get("shards", ())) > 1:
        yield "Shards", f"{len(shards)} HTP contexts, of {', '.join(map(str, shards))} layers"
    yield "SoC", f"{target['soc']} (HTP v{target['htp']}); not run on a phone"


def phone(target: dict[str, Any]) -> Rows:
    yield "Longest prompt", f"{target['longest_prompt']} tokens"
    if target["backend"] == "qnn":
        yield from htp(target)
    needed = (
        f"QNN runtime {target['qnn_version']} or newer" if "qnn_version" in target else "XNNPACK and the LLM kernels"
    )
    yield "The app must ship", f"{needed}, and ExecuTorch {target['executorch_version']}"
    yield "Tokenizer", target["tokenizer_file"]
    if target.get("kv_cache") == "inplace":
        yield "Stock runner", "TextLLMRunner (Android's LlmModule)"
    elif version := target["runner_version"]:
        yield "Stock runner", f"qnn_llama_runner --decoder_model_version {version}"
    else:
        yield "Stock runner", "no --decoder_model_version fits; use the manifest's stop_tokens"
    if mismatch := target["tokenizer_mismatch"]:
        yield "Warning", f"{mismatch}; tokenize in the app instead"


def print_rows(rows: Iterable[tuple[str, str]]) -> None:
    table = Table(show_header=False, box=None, pad_edge=False)
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 200
    with console.capture() as captured:
        console.print(table)
    print(*(line.rstrip() for line in captured.get().splitlines()), sep="\n")
