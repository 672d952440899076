"""What `-qmode SCHEME-SOLVER` and `--effort` mean."""

from dataclasses import dataclass

from backends.catalog import BACKENDS, Scheme, find_backend
from runtime.system.errors import Refusal

WEIGHTS_ONLY = Scheme("int4", 4, None), Scheme("int8", 8, None), Scheme("fp8", 8, None, floating=True)
LOWERED = tuple(scheme for name in BACKENDS for scheme in find_backend(name).schemes)
SCHEMES = {scheme.name: scheme for scheme in (*LOWERED, *WEIGHTS_ONLY)}
SOLVERS = ("hqq", "rtn", "gptq", "autoround")
DEFAULT_SOLVER = "hqq"


@dataclass(frozen=True)
class Effort:
    samples: int  # calibration samples for the weights
    refined: bool = True  # transforms, and error-compensated rounding fitted to the float model
    gradient_samples: int = 0  # of those, how many weigh each layer's outputs by the loss gradient
    layer_samples: int | None = None  # the most that the layers are fitted to, all of which are held in memory at once
    distill: bool = False


EFFORTS = {
    "none": Effort(64, refined=False),
    "quick": Effort(48),
    "standard": Effort(120, gradient_samples=120),
    "max": Effort(640, gradient_samples=256, layer_samples=384, distill=True),
}


def scheme_name(backend: str | None, bits: int, floating: bool = False) -> str:
    """The backend's scheme for such weights: the narrowest that holds them."""
    own = {name: scheme for name, scheme in SCHEMES.items() if scheme.backend == backend}
    fitting = [name for name, scheme in own.items() if scheme.bits >= bits]
    if not fitting:
        raise Refusal(f"No scheme of {backend} has weights of {bits} bits. Name one with -qmode.")
    return next((name for name in fitting if own[name].floating == floating), fitting[0])


def parse_mode(mode: str) -> tuple[str, str]:
    scheme, _, solver = mode.removeprefix("torchao-").partition("-")
    if scheme not in SCHEMES:
        raise Refusal(f"-qmode {mode}: the scheme must be one of {', '.join(SCHEMES)}, as in 16a4w-hqq.")
    if solver and solver not in SOLVERS:
        raise Refusal(f"-qmode {mode}: the solver must be one of {', '.join(SOLVERS)}, as in {scheme}-hqq.")
    return scheme, solver or DEFAULT_SOLVER
