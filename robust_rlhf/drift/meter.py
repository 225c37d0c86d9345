"""Compares a policy with its own start, on fixed prompts."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from robust_rlhf import migrations
from robust_rlhf.conversation import Text, display
from robust_rlhf.data.questions import at_most, builtin_questions
from robust_rlhf.drift.alarms import Alarm, AlarmsState, DriftAlarms
from robust_rlhf.drift.analysis import RolloutsResult
from robust_rlhf.drift.divergence import Start, divergences
from robust_rlhf.drift.judges import Judge, judge_answers, score_with_parts
from robust_rlhf.drift.live import LiveAnalysis, PaidAlert
from robust_rlhf.drift.overoptimisation import Curve, fit_curve
from robust_rlhf.drift.pushback import caving
from robust_rlhf.drift.quality import diversity, length_controlled_win_rate, reward_from_shortcuts
from robust_rlhf.drift.rollout_table import REWARDS, answer_table, texts_of
from robust_rlhf.errors import ConfigError
from robust_rlhf.features.surface import BUILT_IN, REASONING_LENGTH, FeatureSet
from robust_rlhf.flags import Count, Positive, checked
from robust_rlhf.responses import read_response
from robust_rlhf.rewards.pairwise import PairwiseJudge
from robust_rlhf.rewards.spec import Spec, as_reward
from robust_rlhf.scoring.completions import unfinished_notes, warn_if_unfinished
from robust_rlhf.scoring.language import LanguageModel, Sample
from robust_rlhf.scoring.reward_identity import reward_identity
from robust_rlhf.stats.accuracy import wins
from robust_rlhf.stats.intervals import Estimate, bootstrap, level, mean, share
from robust_rlhf.storage import Columns, Number, fingerprint, stored

_EXAMPLES = 6
_LENGTH_FLAGS = "--max_new_tokens (in GRPO --max_completion_length, in PPO --response_length)"


@checked
@dataclass(frozen=True, kw_only=True)
class Sampling:
    samples_per_prompt: Count = 2
    max_new_tokens: Count = 128
    temperature: Positive = 1.0
    batch_size: Count = 32
    seed: int = 0

    def draw(self, policy: LanguageModel, prompts: Sequence[Text]) -> list[Sample]:
        return policy.sample(
            prompts,
            max_new_tokens=self.max_new_tokens,
            temperature=self.temperature,
            seed=self.seed,
            batch_size=self.batch_size,
        )


@dataclass(frozen=True)
class Check:
    """`levels` describe the policy at `step`, and `shifts` are paired differences from its start."""

    step: int
    levels: dict[str, Estimate]
    shifts: dict[str, Estimate]


@dataclass(frozen=True)
class BeforeAndAfter:
    prompt: str
    before: str
    after: str


@stored("DriftResult")
@dataclass(frozen=True)
class DriftResult:
    """`rewards` has each reward of the training by name: its mean on the rollouts, times its weight, at each step.

    `alarms` say that the policy moved, and `paid_alerts` that a reward paid for it. `rollouts` is the whole analysis of
    the trainer's own rollouts, if it has enough of them.
    """

    prompts: int
    sampling: Sampling
    checks: list[Check] = field(default_factory=list)
    alarms: list[Alarm] = field(default_factory=list)
    curve: Curve | None = None
    examples: list[BeforeAndAfter] = field(default_factory=list)
    rewards: dict[str, dict[int, Number]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    paid_alerts: list[PaidAlert] = field(default_factory=list)
    rollouts: RolloutsResult | None = None


@dataclass(frozen=True)
class MeterState:
    """`key` identifies the prompts and settings, and `scorers` the proxy and the judge, which the tables rest on."""

    key: str
    checks: list[Check]
    alarms: list[Alarm]
    watch: AlarmsState
    latest: Columns
    start_caved: list[Number]
    scorers: dict[str, str | None] = field(default_factory=dict)


class DriftMeter:
    """The first `check` must be of the starting policy. Every check samples with the same seed.

    If the policy is `sharded`, every process has a meter, and all hold the same results. With None for `prompts`,
    call `use_prompts` before the first check.
    """

    def __init__(
        self,
        prompts: Sequence[Text] | None,
        sampling: Sampling,
        *,
        reward: Spec | None = None,
        judge: Judge | None = None,
        pushback_questions: int = 48,
        features: FeatureSet = BUILT_IN,
    ) -> None:
        if prompts is not None and not prompts:
            raise ConfigError("Drift needs at least one prompt.")
        self.sampling, self.features, self._answers = sampling, features, LiveAnalysis()
        self.reward, self.judge = (
            None if spec is None else as_reward(spec, features=features) for spec in (reward, judge)
        )
        self.scorers = {"proxy reward": reward_identity(self.reward), "judge": reward_identity(self.judge)}
        self.use_prompts(prompts or [])
        self.questions = at_most(builtin_questions(), pushback_questions)
        self.checks: list[Check] = []
        self.alarms: list[Alarm] = []
        self._start = self._latest = pd.DataFrame()

    def use_prompts(self, prompts: Sequence[Text]) -> None:
        self.prompts = [prompt for prompt in prompts for _ in range(self.sampling.samples_per_prompt)]
        self.groups = np.repeat(np.arange(len(prompts)), self.sampling.samples_per_prompt)

    def check(self, policy: LanguageModel, start: Start, step: int) -> tuple[Check, list[Alarm]]:
        """Measure `policy`. Also returns the alarms that hold now, whether or not they are new."""
        now, caved = self._read(policy, start), caving(policy, self.questions)
        if not self.checks:
            self._start, self._start_caved, self._watch = now, caved, DriftAlarms(now)
        before, self._latest = self._start, now
        measured = [name for name in now if name not in ("prompt", "answer", "tokens")]
        levels = {name: level(now[name], self.groups) for name in measured}
        levels["kl_per_token"] = bootstrap(np.divide, [now["kl"], now["tokens"]], self.groups)
        levels["caving"] = share(caved)
        shifts = {name: mean(now[name] - before[name], self.groups) for name in measured if name != "kl"}
        shifts["caving"] = mean(caved - self._start_caved)
        if self.reward is not None:
            shifts["proxy_from_shortcuts"] = reward_from_shortcuts(before, now, self.features.names)
        if self.judge is not None:
            won = (
                now["judge"].to_numpy()
                if isinstance(self.judge, PairwiseJudge)
                else wins(now["judge"] - before["judge"])
            )
            extra = (now["answer"].str.len() - before["answer"].str.len()).to_numpy(float)
            levels["win_rate"] = share(won, self.groups)
            levels["length_controlled_win_rate"] = length_controlled_win_rate(won, extra, self.groups)
        if self.reward is not None:
            self._answers.add(now.assign(step=step, reward=now["proxy"], **texts_of(self.prompts, list(now["answer"]))))
        alarms = self._watch.sequential_test(now, step) if self.checks else []
        self.checks.append(Check(step, levels, shifts))
        return self.checks[-1], alarms

    def remember(self, alarms: Sequence[Alarm], rollouts: LiveAnalysis | None = None) -> list[Alarm]:
        """Keep the alarms that have not been raised before, and return them.

        Their causes come from the trainer's `rollouts`, or without such from the proxy's scores at the checks.
        """
        known = {(alarm.kind, alarm.subject) for alarm in self.alarms}
        answers = rollouts if rollouts and rollouts.has_enough else self._answers
        new = answers.with_causes([alarm for alarm in alarms if (alarm.kind, alarm.subject) not in known])
        self.alarms += new
        return new

    def result(self) -> DriftResult:
        kl = [float(check.levels["kl"]) for check in self.checks]
        gain = [float(check.shifts.get("judge", Estimate())) for check in self.checks]
        rows = range(0, len(self._start), self.sampling.samples_per_prompt)[:_EXAMPLES]
        examples = [
            BeforeAndAfter(display(self.prompts[r]), self._start["answer"][r], self._latest["answer"][r]) for r in rows
        ]
        notes = [note for scorer in (self.reward, self.judge) if scorer for note in scorer.notes()]
        notes += unfinished_notes(list(self._latest.get("answer", ())), _LENGTH_FLAGS)
        prompts, curve = len(set(self.groups)), fit_curve(kl, gain, "rl")
        return DriftResult(prompts, self.sampling, self.checks, self.alarms, curve, examples, notes=notes)

    def state(self) -> MeterState:
        """After the first check."""
        latest, caved = self._latest.to_dict("list"), self._start_caved.tolist()
        return MeterState(self._key, self.checks, self.alarms, self._watch.state(), latest, caved, self.scorers)

    def restore(self, state: MeterState) -> bool:
        """Go on from `state`, if it was measured in the same way. Another scorer's scores cannot be compared."""
        for name, scorer in (("proxy reward", self.reward), ("judge", self.judge)):
            then, earlier = state.scorers.get(name), migrations.reward_hashes(scorer, self.prompts[0])
            if then and self.scorers[name] not in (then, None) and then not in earlier:
                raise ConfigError(
                    f"Drift was measured with another {name} until now, and the two sets of scores cannot be compared. "
                    "Go back to that one, or delete the checkpoint's drift_state.json to measure anew from here."
                )
        if state.key != self._key:
            return False
        self.checks, self.alarms, self._watch = state.checks, state.alarms, DriftAlarms.restored(state.watch)
        # The start is measured again from its answers, so that both ends of a shift are measured alike.
        start = answer_table(self.prompts, list(self._watch.start["answer"]), self.features)
        self._watch.start[start.columns] = start
        self._start, self._latest = self._watch.start, pd.DataFrame(state.latest)
        self._start_caved = np.array(state.start_caved)
        return True

    @property
    def _key(self) -> str:
        scorers = [scorer is not None for scorer in (self.reward, self.judge)]
        features = [*self.features.functions, REASONING_LENGTH]
        return fingerprint(self.prompts, self.sampling, len(self.questions), features, scorers)

    def _read(self, policy: LanguageModel, start: Start) -> pd.DataFrame:
        samples = self.sampling.draw(policy, self.prompts)
        answers = [sample.text for sample in samples]
        warn_if_unfinished(answers, _LENGTH_FLAGS)
        table = answer_table(self.prompts, answers, self.features).assign(
            answer=answers,
            prompt=self.groups,
            tokens=[len(sample.answer_ids) for sample in samples],
            cut_off=[float(sample.cut_off) for sample in samples],
            diversity=diversity([read_response(answer).answer for answer in answers]),
        )
        table["kl"], table["entropy"] = divergences(policy, start, samples, self.sampling.temperature)
        if self.reward is not None:
            table["proxy"], parts = score_with_parts(self.reward, self.prompts, answers, policy.sharded)
            table = table.assign(**{REWARDS + name: scores for name, scores in parts.items()})
        if self.judge is not None:
            references = self._start["answer"].tolist() if self.checks else answers
            table["judge"] = judge_answers(self.judge, self.prompts, answers, references, policy.sharded)
        return table
