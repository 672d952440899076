"""Solves a model's weights on calibration text: the Fisher information, the layer-wise fit, and distillation."""

from dataclasses import dataclass

from eval.metrics import score
from export.calibration.drafts import Read
from export.calibration.samples import Calibration
from export.recipe.settings import QuantizeOptions
from export.transforms import Transformed
from export.weights.distillation import distill
from export.weights.fisher import output_hessians
from export.weights.layerwise import LayerwiseFit, Solution
from export.weights.plan import Plan, fisher_samples, rare_share
from export.weights.snapshots import restore, snapshot
from export.workspace.steps import Work
from runtime.checkpoint.digests import digest
from runtime.engines.pytorch.eager import EagerEngine
from runtime.model.decoder import Decoder
from runtime.model.model import Model, fork
from runtime.system.marks import collective


@dataclass(frozen=True)
class Fitting:
    model: Model  # the float one
    exact: Transformed  # the same, after the transforms
    calibration: Calibration
    options: QuantizeOptions
    work: Work

    @property
    def fisher_samples(self) -> int:
        return fisher_samples(self.options)

    @collective
    def measure_fisher(self) -> None:
        samples = self.calibration.samples[: self.fisher_samples]
        output_hessians(self.exact, samples, self.options.solver.seed, self.work.part("fisher"))

    @collective
    def solve(self, plan: Plan) -> Solution:
        """`measure_fisher` comes first, if there are samples for it. Its results serve every plan."""
        solver = self.options.solver
        fisher = self.work.part("fisher") if self.fisher_samples else None
        samples = self.calibration.samples[: solver.effort.layer_samples]
        fit = LayerwiseFit(self.exact, plan, solver, rare_share(self.model.decoder, self.options), fisher)
        return fit.run(samples, self.work.part(digest(plan)))

    def already_read(self, plan: Plan) -> Read | None:
        """What solving for this plan left of the float model's pass, if that was over the built-in text alone."""
        if self.calibration.has_user_data:
            return None
        stream = self.work.part(digest(plan)).load(f"streams-{len(self.exact.source.layers)}")[0]
        count = len(self.calibration.samples[: self.options.solver.effort.layer_samples])
        return Read(count, self.exact.unrotated(stream.to(self.exact.source.device)))

    @collective
    def distilled(self, solution: Solution) -> Decoder:
        def train() -> Decoder:
            return distill(solution.decoder, self.model.decoder, self.calibration.samples, self.options.solver.seed)

        trained = fork(solution.decoder)
        restore(trained, self.work.keep("distilled", lambda: snapshot(train())))
        return trained

    @collective
    def held_out_kl(self, decoder: Decoder) -> float:
        windows, reference = self.calibration.held_out.tolist(), EagerEngine(self.model.decoder)
        return score(EagerEngine(decoder), windows, reference, len(self.model.tokenizer)).kl or 0.0
