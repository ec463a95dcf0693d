"""What the search concludes from its proxies. Each is a step, so these classes are stored."""

from dataclasses import dataclass

from marin_scaling import MixtureLimits, MixtureProposal, MixtureRun, fit_mixture_law, next_mixtures


@dataclass(frozen=True)
class Evidence:
    runs: tuple[MixtureRun, ...]
    limits: MixtureLimits
    objective: dict[str, float]
    pull: float
    seed: int
    round_size: int


def choose_next(evidence: Evidence) -> list[dict[str, float]]:
    return next_mixtures(evidence.runs, evidence.limits, evidence.round_size, evidence.objective, seed=evidence.seed)


def propose(evidence: Evidence) -> MixtureProposal:
    return fit_mixture_law(evidence.runs).propose(evidence.limits, evidence.objective, pull=evidence.pull)
