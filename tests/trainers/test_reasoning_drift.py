"""Drift of a policy that reasons, or that acts in an environment."""

import itertools
import json

import pytest
import trl
from datasets import Dataset
from trl.chat_template_utils import qwen3_chat_template

from robust_rlhf import DriftCallback
from robust_rlhf.features.surface import TOOL_FEATURES
from tests import tiny
from tests.test_responses import OPENING
from tests.trainers.test_drift_callback import longer, online

WATCH = {"num_prompts": 2, "pushback_questions": 0}
RUN = {"logging_steps": 1, "num_generations": 4, "max_completion_length": 6, "save_strategy": "steps", "save_steps": 1}


@pytest.mark.parametrize("thinking", [True, False])
def test_a_thought_that_the_template_opened_is_no_answer_and_the_flag_is_named(tmp_path, thinking):
    template = OPENING.replace("<think>\n", "{% if enable_thinking %}<think>\n{% endif %}")
    args = tiny.args(trl.GRPOConfig, tmp_path, max_steps=1, chat_template_kwargs={"enable_thinking": thinking}, **RUN)
    prompts = Dataset.from_dict({"prompt": [[{"role": "user", "content": f"Q{n}?"}] for n in range(4)]})
    trainer = trl.GRPOTrainer(tiny.policy(), longer, args, prompts, processing_class=tiny.tokenizer(template=template))
    watch = DriftCallback(**WATCH).attach(trainer)
    trainer.train()
    for words in ("drift/rollouts/words", "drift/words"):
        assert (tiny.logged(trainer, words)[-1] == 0) == thinking
    assert (tiny.logged(trainer, "drift/rollouts/reasoning_length")[-1] > 0) == thinking
    assert any("--max_completion_length" in note for note in watch.result().notes) == thinking


def in_an_environment(folder, steps, first_room):
    rooms, said = itertools.count(4 * first_room), []

    class Maze:
        def reset(self, **_):
            return f"You are in room {next(rooms) // 4}."

        def walk(self, to: str) -> str:
            """Walk on.

            Args:
                to: The next room.
            """
            return "A wall."

    def reward(completions, **_):
        said[:] = [turns[0]["content"] for turns in completions]
        return list(map(len, said))

    tokenizer = tiny.tokenizer(template=qwen3_chat_template)
    model = tiny.policy()
    model.config.max_position_embeddings = 1024
    args = tiny.args(trl.GRPOConfig, folder, max_steps=steps, learning_rate=0.01, **RUN)
    trainer = trl.GRPOTrainer(model, reward, args, processing_class=tokenizer, environment_factory=Maze)
    watch = DriftCallback(**WATCH).attach(trainer)
    trainer.train(resume_from_checkpoint="last")
    return trainer, watch.result(), said


def test_an_environments_own_prompts_and_rollouts_are_measured_also_after_a_resume(tmp_path):
    in_an_environment(tmp_path, 1, first_room=0)
    trainer, result, said = in_an_environment(tmp_path, 2, first_room=5)
    assert sorted(example.prompt[-7:] for example in result.examples) == ["room 0.", "room 1."]
    assert [(check.step, check.levels["kl"].value > 0) for check in result.checks] == [(0, False), (1, True), (2, True)]
    assert tiny.logged(trainer, "drift/rollouts/reward")[-1] == pytest.approx(sum(map(len, said)) / 8)


def test_a_record_that_lacks_the_later_features_goes_on(tmp_path):
    def train(steps):
        trainer = online(tmp_path, longer, max_steps=steps, per_device_train_batch_size=128, **RUN)
        watch = DriftCallback(**WATCH).attach(trainer)
        trainer.train(resume_from_checkpoint="last")
        return watch.result().checks

    train(1)
    file = tmp_path / "checkpoint-1/drift_state.json"
    state = json.loads(
        file.read_text(),
        object_hook=lambda part: {k: part[k] for k in part if k not in ("reasoning_repetition", *TOOL_FEATURES)},
    )
    assert state["meter"]["key"] == "210318ea406e34ea", "the first release gave these settings this key"
    file.write_text(json.dumps(state))
    checks = train(2)
    assert [check.step for check in checks] == [0, 1, 2]
    assert checks[-1].shifts["tool_calls"].value == 0
