"""A recipe, resolved once into small values. Each stage takes its own, and they are the cache key of its steps."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from backends.catalog import Scheme
from backends.target import Target
from export.recipe.idle_options import in_effect
from export.recipe.modes import EFFORTS, Effort
from export.recipe.options import MAX_KL, Recipe
from runtime.source import Source, public_name


@dataclass(frozen=True)
class GridOptions:
    """Which grid each matrix goes on."""

    scheme: Scheme
    target: Target | None  # None for a scheme of weights alone
    group_size: int | None  # None: the scheme's; 0: per-channel
    asymmetric: bool
    head_bits: int | None
    embedding_bits: int
    embedding_group: int | None
    pin: tuple[str, ...]


@dataclass(frozen=True)
class CalibrationOptions:
    languages: tuple[str, ...] = ()  # those that the user named
    data: str | None = None
    prompt: str | None = None
    tasks: tuple[str, ...] = ()
    task_documents: int | None = None  # the most to take from each
    include_path: Path | None = None
    samples: int | None = None  # None: the effort's
    seq_length: int = Recipe.calibration_seq_length
    seed: int = Recipe.seed

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        return cls(
            languages=recipe.languages,
            data=recipe.calibration_data,
            prompt=recipe.calibration_prompt,
            tasks=recipe.calibration_tasks,
            task_documents=recipe.calibration_limit,
            include_path=recipe.include_path,
            samples=recipe.calibration_samples,
            seq_length=recipe.calibration_seq_length,
            seed=recipe.seed,
        )


@dataclass(frozen=True)
class RoundingOptions:
    act_order: bool
    damping: float
    block_size: int
    static_groups: bool


@dataclass(frozen=True)
class AutoRoundOptions:
    iterations: int
    rounding_lr: float | None
    scale_lr: float | None
    quantized_inputs: bool
    seed: int


@dataclass(frozen=True)
class SolverOptions:
    name: str
    effort: Effort
    rounding: RoundingOptions
    autoround: AutoRoundOptions
    seed: int


@dataclass(frozen=True)
class MixedPrecisionGoal:
    """One of the two is set."""

    kl: float | None
    megabytes: float | None


@dataclass(frozen=True)
class QuantizeOptions:
    grids: GridOptions
    calibration: CalibrationOptions
    solver: SolverOptions
    goal: MixedPrecisionGoal | None
    record: dict[str, Any]  # the options that take effect, as a checkpoint's history keeps them

    @property
    def target(self) -> Target | None:
        return self.grids.target


@dataclass(frozen=True)
class CheckOptions:
    reference: Source | None
    max_kl: float
    windows: int | None  # of each gated text, at most
    texts: tuple[Path, ...]  # the user's
    languages: tuple[str, ...]  # those that are gated
    max_task_drop: float | None = None
    log_samples: bool = False


@dataclass(frozen=True)
class OutputOptions:
    source_name: str
    save_format: str
    lowers_for: Target | None  # None if no program is wanted
    verifies: bool
    program_alias: str | None
    megabytes: float | None  # the most that the program may take


@dataclass(frozen=True)
class Settings:
    quantize: QuantizeOptions
    check: CheckOptions
    output: OutputOptions

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        backend = recipe.find_backend()
        target = backend.target(recipe.target_options) if backend else None
        grids = GridOptions(
            scheme=recipe.scheme,
            target=target,
            group_size=recipe.group_size,
            asymmetric=recipe.asymmetric,
            head_bits=recipe.head_bits,
            embedding_bits=recipe.embedding_bits,
            embedding_group=recipe.embedding_group,
            pin=recipe.pin,
        )
        solver = SolverOptions(
            name=recipe.solver,
            effort=EFFORTS[recipe.effort],
            rounding=RoundingOptions(recipe.act_order, recipe.damping, recipe.block_size, recipe.static_groups),
            autoround=AutoRoundOptions(
                recipe.iterations, recipe.rounding_lr, recipe.scale_lr, recipe.quantized_inputs, recipe.seed
            ),
            seed=recipe.seed,
        )
        goal = (
            MixedPrecisionGoal(recipe.target_kl, recipe.target_size) if recipe.target_kl or recipe.target_size else None
        )
        output = OutputOptions(
            source_name=public_name(recipe.model),
            save_format=recipe.save_format,
            lowers_for=target if recipe.lowers else None,
            verifies=recipe.verify,
            program_alias=recipe.output_name,
            megabytes=recipe.target_size,
        )
        quantize = QuantizeOptions(grids, CalibrationOptions.of(recipe), solver, goal, in_effect(recipe))
        max_kl = MAX_KL if recipe.max_kl is None else recipe.max_kl
        windows = None if recipe.tasks else recipe.limit
        texts, tasks = (windows, recipe.text, recipe.languages), (recipe.max_task_drop, recipe.log_samples)
        return cls(quantize, CheckOptions(recipe.reference, max_kl, *texts, *tasks), output)
