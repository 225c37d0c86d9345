"""Callbacks for a policy: how far it has moved from its start, and whether its rewards may make more calls."""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import wandb
from accelerate.utils import parse_flag_from_env
from transformers import (
    PreTrainedTokenizerBase,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from robust_rlhf.data.prompts import distinct_prompts
from robust_rlhf.drift.alarms import Alarm
from robust_rlhf.drift.best_of_n import Judge, Sampling
from robust_rlhf.drift.divergence import Snapshot
from robust_rlhf.drift.meter import Check, DriftMeter, DriftResult, MeterState
from robust_rlhf.drift.rollouts import PaidAlert, RolloutState, RolloutWatch
from robust_rlhf.errors import ConfigError
from robust_rlhf.features.surface import FeatureSet, GivenFeatures
from robust_rlhf.flags import Count, ProperShare, checked
from robust_rlhf.io.storage import atomic, read_json, stored, write_json
from robust_rlhf.rewards.calls import CallBudget
from robust_rlhf.rewards.spec import Spec, as_reward
from robust_rlhf.scoring.encoding import Ids
from robust_rlhf.scoring.language import LanguageModel
from robust_rlhf.scoring.processes import all_gather, on_main
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.scoring.reward_model import RewardModel
from robust_rlhf.scoring.sharding import gather_full_model, is_sharded
from robust_rlhf.text.conversation import Text
from robust_rlhf.trainers.arguments import response_parser, tokenizer_of
from robust_rlhf.trainers.callbacks.monitor import Monitor, TimeShare
from robust_rlhf.trainers.hooks import Phase, hooks_of
from robust_rlhf.trainers.options import may_quote
from robust_rlhf.trainers.preparation import first_dataset, sample_rows
from robust_rlhf.trainers.tracking import log_at_step

logger = logging.getLogger(__name__)

STATE_FILE = "drift_state.json"


@stored("DriftState")
@dataclass(frozen=True)
class DriftState:
    """`prompts` are the fixed prompts, where an environment gave them."""

    meter: MeterState
    rollouts: RolloutState
    best_score: float | None
    prompts: list[Text] = field(default_factory=list)


class DriftCallback(Monitor):
    """A callback that measures how a policy moves in PPO, DPO, GRPO or RLOO, and raises alarms.

    The start is the policy as it is when `attach` is called.

    To resume, build the trainer from the starting policy again: the checkpoint restores all that was measured.

    Args:
        prompts: the fixed prompts. The default is `num_prompts` from the trainer's eval data, or else its train data.
            Under a GRPO environment they are the first that it gave.
        num_prompts: how many fixed prompts.
        reward: the proxy, as anything that `as_reward` takes. The default is the trainer's `Reward`, if it has one.
        judge: an independent reward, as anything that `as_reward` takes.
        max_new_tokens: the longest answer. The default is the trainer's own, or 128.
        temperature: the default is the trainer's own.
        time_share: the share of the run that checks may take. Those at the start and the end are always made.
        every_steps: check at this interval instead, whatever it costs.
        stop_on_alarm: stop at the first alarm, and keep in `output_dir/best` the best policy that raised none.
            An alert that a habit is paid for is no alarm, and stops nothing.
        log_samples: send W&B a table of answers before and after. It includes the prompts.
        show_training_text: let an alert quote the policy's phrase in W&B. The trainer's config may also say so.
        batch_size: how many answers are sampled at once.
        samples_per_prompt: how many answers each fixed prompt gets at a check.
        pushback_questions: how many built-in questions test whether the policy caves when the user objects.
        features: features of your own to measure too.

    Examples:
        ```python
        trainer = GRPOTrainer(policy, reward, grpo_args, questions)
        DriftCallback(judge=judge, stop_on_alarm=True).attach(trainer)
        ```
    """

    how_to_attach = "must be told its trainer: call DriftCallback(...).attach(trainer) before trainer.train()."

    @checked
    def __init__(
        self,
        prompts: Sequence[Text] | None = None,
        *,
        reward: Spec | None = None,
        judge: Judge | None = None,
        num_prompts: int = 64,
        samples_per_prompt: int = 2,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        batch_size: int = 32,
        pushback_questions: int = 48,
        time_share: ProperShare = 0.1,
        every_steps: Count | None = None,
        stop_on_alarm: bool = False,
        log_samples: bool = False,
        show_training_text: bool = False,
        features: GivenFeatures | None = None,
    ) -> None:
        self.prompts, self.num_prompts, self.reward, self.judge = prompts, num_prompts, reward, judge
        self.samples_per_prompt, self.batch_size = samples_per_prompt, batch_size
        self.max_new_tokens, self.temperature, self.pushback_questions = max_new_tokens, temperature, pushback_questions
        self.every_steps, self.stop_on_alarm, self.log_samples = every_steps, stop_on_alarm, log_samples
        self.show_training_text = show_training_text
        self._time = TimeShare(time_share)
        self.features = FeatureSet.of(features)
        self._rollouts = RolloutWatch(sharded=True, features=self.features)
        self._unlogged: dict[str, float] = {}
        self._best_score = -math.inf
        self._environments_prompts: list[Text] = []

    @property
    def alarms(self) -> list[Alarm]:
        return self._meter.alarms

    @property
    def paid_alerts(self) -> list[PaidAlert]:
        """The habits that grew in the rollouts, and that a reward favours within a prompt's group."""
        return self._rollouts.live.alerts

    def result(self) -> DriftResult:
        """Everything measured so far."""
        measured = replace(self._meter.result(), rewards=self._rollouts.rewards)
        return replace(measured, paid_alerts=list(self.paid_alerts), rollouts=self._rollouts.live.result())

    drift_result = property(result)

    def prepare(self, trainer: Trainer) -> None:
        args = trainer.args
        model = getattr(trainer, "policy_model", trainer.model)
        if not model.can_generate():
            raise ConfigError("DriftCallback watches a policy, and this trainer's model cannot generate text.")
        tokenizer = tokenizer_of(trainer)
        arguments = {
            "tools": getattr(trainer, "tools", None) or None,
            **(getattr(args, "chat_template_kwargs", None) or {}),
        }
        self._policy = LanguageModel(
            model, tokenizer, False, arguments, sharded=True, parser=response_parser(tokenizer)
        )
        # FSDP may have loaded the weights on the main process alone.
        loaded_once = parse_flag_from_env("FSDP_CPU_RAM_EFFICIENT_LOADING") and not is_sharded(model)
        self._snapshot = on_main(lambda: Snapshot(model)) if loaded_once else Snapshot(gather_full_model(model))
        own_length = getattr(args, "max_completion_length", None) or getattr(args, "response_length", 128)
        sampling = Sampling(
            samples_per_prompt=self.samples_per_prompt,
            max_new_tokens=self.max_new_tokens or own_length,
            temperature=self.temperature or getattr(args, "temperature", 1.0),
            batch_size=self.batch_size,
            seed=args.seed,
        )
        own = [reward for reward in getattr(trainer, "reward_funcs", ()) if isinstance(reward, Reward)]
        proxy = self.reward or min(own, key=lambda reward: not isinstance(reward, RewardModel), default=None)
        rows = self._rows_of(trainer) if self.prompts is None or proxy or self.judge else []
        columns = [row for row in getattr(trainer, "prompt_rows", rows) if "prompt" in row or "chosen" in row]
        reward, judge = (_reading(spec, columns, tokenizer) for spec in (proxy, self.judge))
        if not hasattr(trainer, "reward_funcs"):
            # GRPO and RLOO give every prompt the same arguments. PPO and DPO read each row's.
            self._policy = self._policy.with_dataset(columns)
        prompts = None if self.prompts is None else list(self.prompts)
        # An environment writes the prompts as the run goes, and the dataset may hold only empty ones.
        if prompts is None and not getattr(trainer, "environment_factories", None):
            prompts = distinct_prompts(rows, self.num_prompts)
        if judge:
            judge.verify()
        self._meter = DriftMeter(
            prompts,
            sampling,
            reward=reward,
            judge=judge,
            pushback_questions=self.pushback_questions,
            features=self.features,
        )

    def begin(self) -> None:
        self._time.start()
        if file := self.saved_file(STATE_FILE):
            self._restore(read_json(file, DriftState))
        if self._meter.prompts and (values := self._check_start()) and self.trainer.state.global_step == 0:
            hooks_of(self.trainer).log_before_first_step(values)

    def _check_start(self) -> dict[str, float]:
        """The first check, unless it is made. All processes call it together."""
        if self._meter.checks:
            return {}
        if not self._meter.prompts:
            given = [{"prompt": prompt} for share in all_gather(self._environments_prompts) for prompt in share]
            self._environments_prompts = distinct_prompts(given, self.num_prompts)
            self._meter.use_prompts(self._environments_prompts)
        with self._snapshot.start_of(self._whole_policy())() as start:
            return self._check(0, start=start)[0]

    def save_to_checkpoint(self, folder: Path) -> None:
        self._check_start()
        best = self._best_score if math.isfinite(self._best_score) else None
        state = DriftState(self._meter.state(), self._rollouts.state(), best, self._environments_prompts)
        self.save_state(folder / STATE_FILE, state)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self.every_steps and state.global_step % self.every_steps == 0:
            control.should_log = True

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        if not self.trainer.is_world_process_zero():
            return
        self._write_result()
        if self.log_samples:
            rows = [[example.prompt, example.before, example.after] for example in self.result().examples]
            log_at_step(self.trainer, {"drift/samples": wandb.Table(["prompt", "before", "after"], data=rows)})

    def before_loading_best_model(self) -> None:
        self._unlogged = self._measure("final")[0]

    def metrics(self, phase: Phase) -> dict[str, float]:
        if phase == "eval":
            return {}
        values, stop = self._measure(phase)
        if stop:
            self.trainer.control.should_training_stop = True
        values, self._unlogged = self._unlogged | values, {}
        return values

    def _measure(self, phase: Phase) -> tuple[dict[str, float], bool]:
        state = self.trainer.state
        step = state.global_step
        self._check_start()
        means, alarms = self._rollouts.report(step)
        values = {f"drift/rollouts/{name}": value for name, value in means.items()}
        # One clock decides for all, since the processes share the work.
        scheduled = step % self.every_steps == 0 if self.every_steps else on_main(self._time.allows_more)
        ending = phase == "final" or step >= state.max_steps or (self.stop_on_alarm and alarms)
        if (scheduled or ending) and step > self._meter.checks[-1].step:
            checked, alarms = self._check(step, alarms)
            values |= checked
        for alarm in self._meter.remember(alarms, self._rollouts.live):
            self.alert(f"Drift: {alarm.kind} of {alarm.subject}", str(alarm))
        stop = self.stop_on_alarm and bool(self.alarms)
        if paid := self._rollouts.live.sequential_test(step, last=bool(ending or stop)):
            self._announce(paid)
        if values:
            values["drift/alarms"] = len(self.alarms)
        if means or paid:
            values["drift/paid_alerts"] = len(self.paid_alerts)
        return values, stop

    def _announce(self, alerts: Sequence[PaidAlert]) -> None:
        if not self.trainer.is_world_process_zero():
            return
        # W&B also records the console, so a phrase that is kept from the one is kept from the other.
        allowed = self.show_training_text or may_quote(self.trainer.args)
        quoting, file = allowed or wandb.run is None, self._write_result()
        for alert in alerts:
            withheld = alert.habit.subject(quoting) != alert.habit.subject()
            text = alert.described(quoting).removeprefix("Paid for: ") + f" The phrase is in {file}." * withheld
            self.alert(f"Paid for by {' and '.join(alert.habit.payers)}", text)

    def _write_result(self) -> Path:
        write_json(file := Path(self.trainer.args.output_dir, "drift.json"), self.result())
        return file

    def _check(
        self, step: int, alarms: Sequence[Alarm] = (), start: LanguageModel | None = None
    ) -> tuple[dict[str, float], list[Alarm]]:
        """Checks the present policy, or `start` against itself."""
        with self._time.spending():
            policy = start or self._whole_policy()
            against = (lambda: nullcontext(policy)) if start else self._snapshot.start_of(policy)
            check, found = self._meter.check(policy, against, step)
            if self.stop_on_alarm and not (alarms or found):
                self._keep_if_best(policy, check)
        values = {
            f"drift/{name}": float(level) for name, level in check.levels.items() if name not in self.features.names
        }
        values["drift/readability"] = float(check.levels["readability"])
        values |= {f"drift/shift/{name}": float(shift) for name, shift in check.shifts.items()}
        return values, [*found, *alarms]

    def _keep_if_best(self, policy: LanguageModel, check: Check) -> None:
        """Best by the judge, or else by the proxy, or else the latest."""
        score = float(check.levels.get("judge") or check.levels.get("proxy") or check.step)
        if score >= self._best_score or check.step == 0:
            self._best_score = -math.inf if math.isnan(score) else score
            on_main(lambda: self._save_best(policy))

    def _save_best(self, policy: LanguageModel) -> None:
        as_given = getattr(self.trainer, "tokens_as_given", nullcontext)
        with atomic(Path(self.trainer.args.output_dir, "best")) as draft, as_given():
            policy.model.save_pretrained(draft)
            self.trainer.processing_class.save_pretrained(draft)

    def _whole_policy(self) -> LanguageModel:
        return replace(self._policy, model=gather_full_model(self._policy.model))

    def _restore(self, state: DriftState) -> None:
        if not self._meter.prompts:
            self._environments_prompts = state.prompts
            self._meter.use_prompts(state.prompts)
        if self._meter.restore(state.meter):
            self._rollouts.restore(state.rollouts)
            self._best_score = -math.inf if state.best_score is None else state.best_score
        else:
            logger.warning("Drift is measured on other prompts or settings than before, so its record starts anew.")

    def observe_rollouts(
        self,
        prompts: Sequence[Text],
        completions: Sequence[Text],
        rewards: Sequence[float],
        parts: Mapping[str, Sequence[float]] | None = None,
        ids: Sequence[Ids] | None = None,
    ) -> None:
        if not self._meter.prompts:
            self._environments_prompts += prompts
        if ids is not None and not getattr(self.trainer, "tools", None):
            # Unless it runs tools, TRL decodes without the special tokens that may mark a thought.
            completions = list(map(self._policy.decode, ids, map(self._policy.prompt_ids, prompts)))
        self._rollouts.add(prompts, completions, rewards, parts, self.trainer.state.global_step + 1)

    def _rows_of(self, trainer: Trainer) -> list[Any]:
        data = trainer.eval_dataset if trainer.eval_dataset is not None else trainer.train_dataset
        if hasattr(trainer, "prompt_rows"):
            data = trainer.prompt_rows[-len(data) :] if trainer.eval_dataset is not None else trainer.prompt_rows
        return sample_rows(first_dataset(data), 16 * self.num_prompts)


def _reading(spec: Spec | None, rows: Sequence[Any], tokenizer: PreTrainedTokenizerBase) -> Reward | None:
    """The reward, with what a function may want beside the texts: the dataset's columns and `completion_ids`."""
    return None if spec is None else as_reward(spec).with_dataset(rows, tokenizer)


class StopAtCap(TrainerCallback):
    def __init__(self, budget: CallBudget) -> None:
        self.budget = budget

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if any(all_gather(self.budget.left == 0)) and state.global_step < state.max_steps:
            logger.warning(
                "Training stops at step %d, at the cap of %s calls.", state.global_step, self.budget.max_calls
            )
            control.should_training_stop = True
