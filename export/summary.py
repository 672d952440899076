"""The table that ends an export."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from runtime import bundle


def quality(manifest: dict[str, Any]) -> Iterator[tuple[str, str]]:
    check, text = manifest["check"], manifest["check"]["text"]
    yield "Reference", check["reference"]
    yield (
        "Perplexity",
        f"{text['perplexity']:.2f} (reference {text['reference_perplexity']:.2f}), on {text['tokens']} tokens",
    )
    yield "KL, top-1", f"{text['kl']:.4f}, {text['top1']:.1%}"
    if chat := check["chat"]:
        yield "On its own answers", f"KL {chat['score']['kl']:.4f}, top-1 {chat['score']['top1']:.1%}"
        for answer in chat["answers"]:
            if answer["loops"]:
                yield "Warning", f'the answer to "{answer["question"]}" repeats itself'
    for task, figures in check["tasks"].get("quantized", {}).items():
        for name, value in figures.items():
            if not name.endswith("_stderr"):
                yield task, f"{name} {value:.4f} (reference {check['tasks']['reference'][task][name]:.4f})"
    if reason := manifest["solved"].get("solved_again"):
        yield "Solved again", f"{reason}; the KL above is the cost"
    for step in manifest["solved"].get("transforms", ()):
        if step.startswith("skipped"):
            yield "Transforms", step
    for index, (name, kl) in enumerate(manifest["solved"].get("stages", {}).items()):
        yield "KL by stage" if index == 0 else "", f"{kl:.4f}  {name}"
    if verification := manifest.get("verification"):
        where = "on the emulator" if verification["ran"] == bundle.EMULATOR_PTE else "on this CPU"
        worst = max(verification["kl"].values())
        yield (
            "Verified",
            f"{verification['ran']} {where}: KL {worst:.5f} from eager (limit {verification['tolerance']})",
        )
    elif "target" in manifest:
        yield "Verified", "no (--no-verify)"


def size(manifest: dict[str, Any]) -> Iterator[tuple[str, str]]:
    grids = ", ".join(f"{count} x {grid}" for grid, count in manifest["solved"].get("grids", {}).items())
    yield "Decoder weights", f"{manifest['bits_per_weight']:.2f} bits each" + (f": {grids}" if grids else "")
    if manifest["cache_bits"]:
        yield "Context", f"{manifest['context']} tokens, {manifest['cache_bits']}-bit cache"
    if program := manifest["files"].get(bundle.PHONE_PTE):
        yield bundle.PHONE_PTE, f"{program['bytes'] / 1e6:.1f} MB"


def htp(target: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if "floor" in (decode := next(iter(target["traffic"].values()))):
        read, floor = decode["read_total"] / 1e6, decode["floor"] / 1e6
        yield "Read per token", f"{read:.1f} MB (compiler estimate; the weights and the cache are {floor:.1f})"
    if len(shards := target.get("shards", ())) > 1:
        yield "Shards", f"{len(shards)} HTP contexts, of {', '.join(map(str, shards))} layers"
    yield "SoC", f"{target['soc']} (HTP v{target['htp']}); not run on a phone"


def phone(target: dict[str, Any]) -> Iterator[tuple[str, str]]:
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


def print_summary(folder: Path, manifest: dict[str, Any]) -> None:
    table = Table(show_header=False, box=None, pad_edge=False)
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    rows = [*quality(manifest), *size(manifest), *(phone(manifest["target"]) if "target" in manifest else ())]
    for row in [*rows, ("Time", f"{manifest['seconds']['Total']:.0f} s"), ("Written to", str(folder))]:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 200
    with console.capture() as captured:
        console.print(table)
    print("", *(line.rstrip() for line in captured.get().splitlines()), sep="\n")
