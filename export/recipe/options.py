"""Every option of an export, with its default. The command line is generated from this."""

import json
import re
from dataclasses import Field, dataclass, field, fields, replace
from os import PathLike
from pathlib import Path
from typing import Any, get_args

from backends.catalog import BACKENDS, CPU, CPU_BACKEND, DEFAULT_BACKEND, Backend, Scheme, TargetOptions, find_backend
from eval.languages import parse_languages
from eval.tasks import TASK_HELP, TaskRun
from export.recipe.modes import EFFORTS, SCHEMES, parse_mode, scheme_name
from runtime import defaults
from runtime.source import Source
from runtime.system.errors import Refusal
from runtime.tokenizer import template_options

MODEL, WEIGHTS, MIXED, DATA = "model and target", "quantization", "mixed precision", "calibration"
ROUNDING, AUTOROUND, CHECKS = "error-compensated rounding (gptq, and every effort above none)", "autoround", "checks"
MAX_KL = 0.25
SEEDS = 2**63
CACHES = ("concat", "inplace")
PIN = re.compile(r"(.+)=(8|4)(?:g([1-9]\d*))?")


def option(default: Any, group: str, text: str, *flags: str, least: float | None = None, **extra: Any) -> Any:
    """A field. `flags` are other spellings of it, `least` is its lowest value, and `extra` goes to argparse."""
    return field(default=default, metadata={"group": group, "help": text, "flags": flags, "least": least, **extra})


def as_declared(value: Any, spec: Field[Any]) -> Any:
    """Programs give a path as a string or a `Path`, and several names or paths as a list, or one alone."""
    if spec.default == ():
        items = (value,) if isinstance(value, str | PathLike) else tuple(value or ())
        return tuple(dict.fromkeys(map(Path, items))) if Path in get_args(spec.type) else items
    if spec.name == "soc_model" and isinstance(value, list | tuple):
        return ",".join(value)
    if isinstance(value, dict):
        return json.dumps(value)
    if isinstance(value, str | PathLike):
        return Path(value) if Path in get_args(spec.type) else str(value)
    return value


@dataclass(frozen=True, kw_only=True)
class Recipe:
    model: Source = option(defaults.MODEL, MODEL, "a hub id, or a float or quantized checkpoint folder")
    reference: Source | None = option(
        None, MODEL, "where the float model is now, for a quantized --model", metavar="SOURCE"
    )
    chat_template_kwargs: str | None = option(None, MODEL, template_options.HELP, metavar="JSON")
    output_dir: Path | None = option(None, MODEL, "default: a new folder named after the model and mode", "-o")
    output_name: str | None = option(None, MODEL, "a second name in the bundle for the program's file", "-n")
    save_format: str = option("packed", MODEL, "of OUT/quantized", choices=("packed", "int", "fake"))
    device: str | None = option(None, MODEL, "cpu, cuda or cuda:N (default: cuda where there is one)")
    backend: str | None = option(None, MODEL, "picks the scheme where -qmode does not", choices=tuple(BACKENDS))
    soc_model: str = option(
        "SM8650", MODEL, "the phone's chip, as in SM8750 or '8 Gen 3'; or a fleet, as in SM8650,SM8750,cpu"
    )
    max_seq_len: int | None = option(
        None, MODEL, f"the context length C (default: {defaults.CONTEXT})", "--max_seq_length", least=8
    )
    prefill_len: int | None = option(
        None, MODEL, "tokens in a prefill call (default: C/4; at most 128, or 64 with delta nets)", least=2
    )
    kv_cache: str | None = option(
        None, MODEL, "QNN: concat (default) for Qualcomm's runner, inplace for TextLLMRunner", choices=CACHES
    )
    shards: int | None = option(None, MODEL, "HTP contexts (default: the fewest that hold the model)", least=1)
    further_methods: bool = option(
        True, MODEL, "QNN: also compile what only our runner calls, to check drafts and to start in a short context"
    )
    lookahead: bool = option(False, MODEL, "QNN: make model.pte for the lookahead mode of Qualcomm's runner")

    quantization_mode: str | None = option(
        None, WEIGHTS, "SCHEME-SOLVER (default: a quantized model's own, else 16a4w-hqq)", "-qmode"
    )
    effort: str = option("standard", WEIGHTS, "refinement around the solver", choices=tuple(EFFORTS))
    group_size: int | None = option(
        None,
        WEIGHTS,
        "a scale for every N inputs; 0 is per-channel (default: 32 in 8da4w and GGUF, else 0)",
        "-G",
        least=0,
    )
    asymmetric: bool = option(False, WEIGHTS, "give weights zero points; for int4 and int8 only")
    head_bits: int | None = option(
        None, WEIGHTS, "of the output layer (default: 8, but 4 for rare tokens in 16a4w and 8da4w)", choices=(4, 8)
    )
    embedding_bits: int = option(8, WEIGHTS, "of the embedding", choices=(4, 8))
    embedding_group: int | None = option(None, WEIGHTS, "a scale for every N of its columns; not in QNN", least=2)
    kv_bits: int | None = option(None, WEIGHTS, "of the cache (default: 8, or 16 if 8 costs too much)", choices=(8, 16))
    seed: int = option(0, WEIGHTS, "the same seed gives the same weights", least=0)

    target_kl: float | None = option(None, MIXED, "promote layers until KL is at most this", least=1e-4)
    target_size: float | None = option(None, MIXED, "promote layers while the file fits this many MB", least=1e-3)
    pin: tuple[str, ...] = option((), MIXED, "fix layers' grids, as in 'v_proj=8' or 'layers.0.*=4g32'; repeatable")

    languages: tuple[str, ...] = option(
        (), DATA, "those that the app serves, as in de,es,zh: calibrated on, checked and gated", metavar="CODE"
    )
    calibration_data: str | None = option(
        None, DATA, "a file of text, records or chats (default: built-in texts, and the model's own)"
    )
    calibration_prompt: str | None = option(None, DATA, "calibration text, given on the command line")
    calibration_tasks: tuple[str, ...] = option((), DATA, "lm-eval tasks whose training text is used")
    calibration_limit: int | None = option(None, DATA, "documents to take from each task", least=1)
    calibration_samples: int | None = option(None, DATA, "default: set by --effort", least=1)
    calibration_seq_length: int = option(256, DATA, "tokens in a sample; at most the context length", least=8)
    include_path: Path | None = option(None, DATA, "a folder of your own lm-eval task files")

    act_order: bool = option(True, ROUNDING, "round the columns that matter most first")
    damping: float = option(0.025, ROUNDING, "added to the Hessian's diagonal, as a share of its mean", least=0)
    block_size: int = option(32, ROUNDING, "columns between updates; changes only the speed", least=1)
    static_groups: bool = option(
        True, ROUNDING, "keep the first group scales; if not, fit them to the compensated weights and round again"
    )

    iterations: int = option(200, AUTOROUND, "steps for each block", least=1)
    rounding_lr: float | None = option(None, AUTOROUND, "default: 1/iterations", least=0)
    scale_lr: float | None = option(None, AUTOROUND, "default: 1/iterations", least=0)
    quantized_inputs: bool = option(
        True, AUTOROUND, "tune each block on the quantized blocks' outputs, not the float ones'"
    )

    text: tuple[Path, ...] = option(
        (), CHECKS, "files of text or chats for the eager check, each gated (default: a built-in one)", metavar="FILE"
    )
    limit: int | None = option(
        None, CHECKS, "check only the first N windows of each text, or N documents of each task", least=1
    )
    tasks: tuple[str, ...] = option((), CHECKS, "also run these lm-eval tasks, on the float and the quantized model")
    num_fewshot: int | None = option(None, CHECKS, "examples before each question (default: the task's own)", least=0)
    batch_size: int = option(defaults.TASK_BATCH, CHECKS, "for tasks", least=1)
    apply_chat_template: bool = option(False, CHECKS, TASK_HELP["apply_chat_template"])
    system_instruction: str | None = option(None, CHECKS, TASK_HELP["system_instruction"])
    log_samples: bool = option(False, CHECKS, "write each task's prompts, answers and scores to OUT/samples-*.jsonl")
    max_task_drop: float | None = option(
        None, CHECKS, "fail if a task's metric falls by more, as in 0.02 for two points of accuracy", least=0
    )
    max_kl: float | None = option(
        None, CHECKS, f"a model past this is not lowered (default: {MAX_KL}, or the limit that it last failed)", least=0
    )
    verify: bool = option(True, CHECKS, "run the compiled program, and compare it with the eager model")
    eval_only: bool = option(False, CHECKS, "quantize and check, but write no program")

    named: frozenset[str] = field(default=frozenset(), compare=False)  # on a command line, even at their defaults

    def __post_init__(self) -> None:
        for name, spec in OPTIONS.items():
            object.__setattr__(self, name, as_declared(getattr(self, name), spec))
            value, least, choices = getattr(self, name), spec.metadata["least"], spec.metadata.get("choices")
            if value is not None and least is not None and not value >= least:
                raise Refusal(f"--{name} must be at least {least}.")
            if value is not None and choices and value not in choices:
                raise Refusal(f"--{name} must be one of {', '.join(map(str, choices))}.")
        object.__setattr__(self, "languages", parse_languages(self.languages))
        if self.chips == [CPU] and not (self.backend or self.quantization_mode):
            object.__setattr__(self, "backend", CPU_BACKEND)
        if self.seed >= SEEDS:
            raise Refusal(f"--seed must be below {SEEDS}.")
        if self.output_name and (Path(self.output_name).name != self.output_name or "emulator" in self.output_name):
            raise Refusal("-n takes a plain file name other than emulator.pte. Give the folder with -o.")
        if self.target_kl and self.target_size:
            raise Refusal("Give --target-kl or --target-size, not both.")
        if (self.target_kl or self.target_size) and (self.scheme.bits == 8 or self.effort == "none"):
            raise Refusal("--target-kl and --target-size need a 4-bit scheme, and an effort above none.")
        integer_only = self.pin or self.group_size or self.asymmetric or 4 in (self.head_bits, self.embedding_bits)
        if self.scheme.floating and (integer_only or self.solver not in ("hqq", "rtn")):
            raise Refusal("fp8 rounds each channel to nearest, and has no other options. For those, use -qmode int8.")
        for pin in self.pin:
            if not PIN.fullmatch(pin):
                raise Refusal(f"--pin {pin}: write PATTERN=BITS, as in 'v_proj=8', or 'layers.0.*=4g32' for groups.")
        if self.asymmetric and self.scheme.backend:
            raise Refusal("The phone's kernels take no zero points on weights. Drop --asymmetric, or use -qmode int4.")
        if self.backend and self.backend != self.scheme.backend:
            schemes = " or ".join(name for name, scheme in SCHEMES.items() if scheme.backend == self.backend)
            raise Refusal(
                f"-qmode {self.quantization_mode} does not run on {self.backend.upper()}. For that, use {schemes}."
            )
        if not all(self.chips):
            raise Refusal(f"--soc_model {self.soc_model!r} has an empty name. Write names with commas between them.")
        backend = self.find_backend()
        if self.is_fleet and not (backend and backend.takes_soc and self.lowers):
            raise Refusal("Several chips take -qmode 16a4w or 16a8w, and no --eval-only. Else name only one.")
        if self.chips == [CPU] and backend and backend.takes_soc:
            raise Refusal(
                f"-qmode {self.mode[0]} is for an NPU. For cpu alone, use {scheme_name(CPU_BACKEND, self.scheme.bits)}."
            )
        for chip in self.chips:
            if backend and (chip != CPU or not self.is_fleet):
                backend.check(replace(self.target_options, soc_model=chip))
        if self.prefill_len and not self.takes_prefill_len:
            raise Refusal("Only QNN's concat cache has a prefill of fixed length. Drop --prefill_len.")

    @property
    def chips(self) -> list[str]:
        """Those of --soc_model, once each. `cpu` comes last."""
        names = dict.fromkeys(
            CPU if name.strip().lower() == CPU else name.strip() for name in self.soc_model.split(",")
        )
        return sorted(names, key=CPU.__eq__)

    @property
    def is_fleet(self) -> bool:
        return len(self.chips) > 1

    @property
    def task_run(self) -> TaskRun:
        options = self.include_path, self.limit, self.num_fewshot, self.batch_size
        return TaskRun(self.tasks, *options, self.apply_chat_template, self.system_instruction)

    @property
    def mode(self) -> tuple[str, str]:
        """The scheme's name and the solver's."""
        return parse_mode(self.quantization_mode or scheme_name(self.backend or DEFAULT_BACKEND, 4))

    @property
    def scheme(self) -> Scheme:
        return SCHEMES[self.mode[0]]

    @property
    def solver(self) -> str:
        return self.mode[1]

    @property
    def names_solver(self) -> bool:
        return (self.quantization_mode or "").endswith(f"-{self.solver}")

    def find_backend(self) -> Backend | None:
        """None for a scheme of weights alone."""
        return find_backend(self.scheme.backend) if self.scheme.backend else None

    @property
    def target_options(self) -> TargetOptions:
        return TargetOptions(
            self.chips[0],
            self.kv_cache,
            self.kv_bits,
            self.prefill_len,
            self.shards,
            self.embedding_group,
            self.further_methods,
            self.lookahead,
        )

    @property
    def takes_prefill_len(self) -> bool:
        backend = self.find_backend()
        return backend is not None and backend.takes_prefill_len(self.target_options)

    @property
    def lowers(self) -> bool:
        return self.scheme.backend is not None and not self.eval_only


OPTIONS = {option.name: option for option in fields(Recipe) if option.metadata}
