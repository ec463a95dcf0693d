"""A fine-tuning, round by round: pack the chats, choose the settings, train, export, and check the replies."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from marin_steps import ArtifactStep, Resources

from experiments.errors import LadderError
from experiments.runs import Lab, Round, Rounds
from experiments.sft.inputs import BaseModel
from experiments.sft.rows import RowCounts
from experiments.sft.settings import ENOUGH_STEPS, Chooser, Settings
from experiments.sft.stages import Stages, make_stages
from experiments.sft.tuning import Tuned
from experiments.sft.turns import TurnCounts

_MOSTLY = 0.9


@dataclass(frozen=True)
class SftOutcome:
    base: str
    params: int
    settings: Settings
    model: str
    replies: str
    built: int
    cached: int
    stale: int
    data: RowCounts
    tuned: Tuned
    turns: TurnCounts
    warnings: list[str]


class FineTuning:
    def __init__(
        self,
        lab: Lab,
        base: BaseModel,
        chats: Sequence[ArtifactStep[Any]],
        validation: Sequence[ArtifactStep[Any]],
        chooser: Chooser,
    ) -> None:
        self._lab, self._base, self._chats, self._validation, self._chooser = lab, base, chats, validation, chooser
        self._resources = Resources(cpus=lab.hardware.local_cores, gpus=lab.hardware.gpus)

    def rounds(self) -> Rounds[SftOutcome]:
        lab, prefix = self._lab, self._lab.runner.prefix
        lab.say(f"Base model: {self._base.name}, of {self._base.params:,} parameters")
        settings = yield from self._choosing()
        stages = self._stages(settings)
        counts = lab.result(stages.rows)
        lab.say(f"Settings: {_as_flags(settings)}, which is {settings.steps(counts.rows):,} steps")
        # A finished run is asked for through its export, so weights that were deleted are not trained again.
        if not lab.is_finished(stages.tuned) or self._divergence(stages):
            for note in _dropped(counts, settings):
                lab.say(f"Warning: {note}")
            yield Round("Fine-tune", steps=[stages.tuned])
        if divergence := self._divergence(stages):
            raise LadderError(
                f"The fine-tuning diverged, and nothing was exported: {divergence}. "
                f"Give a --learning-rate well below {settings.learning_rate:g}."
            )
        yield Round("Export, and check the replies", steps=[stages.model, stages.turns])
        tuned, turns = lab.result(stages.tuned), lab.result(stages.turns)
        return SftOutcome(
            base=self._base.name,
            params=self._base.params,
            settings=settings,
            model=stages.model.path(prefix),
            replies=f"{stages.turns.path(prefix)}/replies.jsonl",
            built=lab.built,
            cached=lab.cached,
            stale=len(lab.stale),
            data=counts,
            tuned=tuned,
            turns=turns,
            warnings=[*_dropped(counts, settings), *_advice(settings, tuned, turns)],
        )

    def _choosing(self) -> Rounds[Settings]:
        lab, chooser = self._lab, self._chooser
        stored = self._stages(fixed := chooser.fixed_defaults(self._base.is_run)).tuned
        if lab.is_finished(stored) and lab.result(stored).fresh_ids is None:
            yield from self._packing(fixed)
            return fixed
        settings = chooser.by_size()
        counts = yield from self._packing(settings)
        if (shorter := chooser.with_shorter_rows(settings, counts)) != settings:
            counts = yield from self._packing(shorter)
        return chooser.with_enough_epochs(shorter, counts)

    def _packing(self, settings: Settings) -> Rounds[RowCounts]:
        stages = self._stages(settings)
        yield Round(f"Pack the chats in rows of {settings.seq_len:,}", steps=[stages.rows])
        return self._lab.result(stages.rows)

    def _stages(self, settings: Settings) -> Stages:
        return make_stages(self._base, self._chats, self._validation, settings, self._resources, self._chooser.is_tiny)

    def _divergence(self, stages: Stages) -> str | None:
        tuned, guess = self._lab.result(stages.tuned), math.log(self._lab.result(stages.tokenizer).vocab_size)
        if tuned.divergence or tuned.loss_after <= max(guess, 1.05 * tuned.loss_before):
            return tuned.divergence
        return f"the held-out loss went from {tuned.loss_before:.3g} to {tuned.loss_after:.3g}, worse than a guess"


def _as_flags(settings: Settings) -> str:
    names = "seq_len", "batch_size", "epochs", "learning_rate"
    return " ".join(f"--{name.replace('_', '-')} {getattr(settings, name):g}" for name in names)


def _dropped(counts: RowCounts, settings: Settings) -> Iterator[str]:
    total = counts.conversations + counts.held_out + counts.too_long + counts.unsupervised
    if counts.too_long:
        remedy = f"--seq-len {counts.longest} keeps them all" if counts.longest else "Raise --seq-len to keep them"
        how_many = f"{counts.too_long:,} of {total:,} chats"
        yield f"{how_many} are longer than a row of {settings.seq_len:,} tokens, and are left out. {remedy}."
    if counts.unsupervised:
        yield f"{counts.unsupervised:,} of {total:,} chats have no reply to train on, and are left out."


def _advice(settings: Settings, tuned: Tuned, turns: TurnCounts) -> Iterator[str]:
    if tuned.loss_after > tuned.loss_before:
        yield "The held-out loss rose. Lower --learning-rate or --epochs."
    elif turns.well_formed >= _MOSTLY * turns.prompts:
        return
    elif tuned.steps < ENOUGH_STEPS:
        epochs = math.ceil(settings.epochs * ENOUGH_STEPS / tuned.steps)
        yield (
            f"{tuned.steps:,} steps are few to learn the form of a turn. Give more chats, or for about {ENOUGH_STEPS} "
            f"steps, --seq-len {settings.seq_len} --epochs {epochs}."
        )
    elif turns.empty:
        yield "The model has learnt to end a turn, but not always to reply first. Give more chats, or raise --epochs."
    else:
        yield (
            f"A turn is cut off after {settings.max_new_tokens} tokens. If your replies are longer, raise "
            "--max-new-tokens. Otherwise give more chats, more --epochs or a larger model."
        )
