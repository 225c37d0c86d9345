"""What a reward model is shown of reasoning and tool calls."""

import pytest
from datasets import Dataset

from robust_rlhf import RewardModel
from robust_rlhf.scoring.encoding import PLAIN_TEMPLATE, TextEncoder
from robust_rlhf.text.responses import ToolCall
from tests import tiny
from tests.test_responses import OSLO, USER, bot
from tests.trainers.test_reward import trainer_of

HIDING = tiny.TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
THOUGHTS = ("<think>sound</think>Four.", "<think>lucky</think>Four.")


@pytest.mark.parametrize(
    ("template", "reasoning", "seen"),
    [
        (HIDING, "template", False),
        (HIDING, "show", True),
        (tiny.TEMPLATE, "template", True),
        (tiny.TEMPLATE, "hide", False),
    ],
    ids=range(4),
)
def test_the_choice_holds_in_training_and_after_loading(tmp_path, caplog, template, reasoning, seen):
    answers = [[bot(text)] for text in THOUGHTS]
    pairs = Dataset.from_list([{"prompt": [USER], "chosen": answers[0], "rejected": answers[1]}])
    trainer = trainer_of(tmp_path, pairs, tokenizer=tiny.tokenizer(template=template), reasoning=reasoning)
    assert ("1 of 1 train pairs, such as pair_id [0], have the same tokens" in caplog.text) != seen
    trainer.save_model()
    reward = RewardModel.from_pretrained(tmp_path)
    assert reward.encoder.encode([[USER]], answers[:1]) == [trainer.train_dataset[0]["chosen_ids"]]
    sound, lucky = reward([[USER]] * 2, answers)
    assert (abs(sound - lucky) > 1e-5) == seen


@pytest.mark.parametrize("options", [{}, {"style": "plain"}, {"style": "transcript"}, {"text_pair": True}])
@pytest.mark.parametrize("reasoning", ["show", "hide"])
def test_calls_are_always_read_and_reasoning_as_chosen(options, reasoning):
    tokenizer = tiny.tokenizer(template=PLAIN_TEMPLATE.read_text())
    answers = [[bot("", OSLO, reasoning_content="sound")], [bot("<think>sound</think>", ToolCall("weather", {}))]]
    texts = tokenizer.batch_decode(TextEncoder(tokenizer, reasoning=reasoning, **options).encode([[USER]] * 2, answers))
    assert [("sound" in text, "Norway" in text) for text in texts] == [(reasoning == "show", at == 0) for at in (0, 1)]


def test_hiding_changes_no_answer_that_has_no_reasoning():
    hiding, usual = (TextEncoder(tiny.tokenizer(), reasoning=choice) for choice in ("hide", "template"))
    assert hiding.encode(["2+2?"] * 2, [f" {THOUGHTS[0]}", " Four. "]) == usual.encode(
        ["2+2?"] * 2, [" Four.", " Four. "]
    )
