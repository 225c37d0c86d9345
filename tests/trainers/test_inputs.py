"""The trainers take what `load_pairs` takes and gives, and leave the caller's configs as they were."""

import copy
import json

import peft
import pytest
import trl
from datasets import Dataset

from robust_rlhf import (
    MemorizationCallback,
    RobustDPOConfig,
    RobustDPOTrainer,
    RobustRewardTrainer,
    RobustRLHFError,
    load_pairs,
)
from robust_rlhf.cli.main import main
from robust_rlhf.trainers import launch
from tests import tiny

TEMPLATE = (
    "{% if tools %}[{{ tools[0].function.name }}]{% endif %}{% if mood is defined %}[{{ mood }}]{% endif %}"
    + tiny.TEMPLATE
)
TOOLS = [{"type": "function", "function": {"name": "clock"}}]
PLAIN = "Why is that so? good</s>", "Why is that so? bad</s>"
CHAT = tuple(f"<s>user: Why is that so?</s>assistant: {answer}</s>" for answer in ("good", "bad"))
ROW = {"prompt": "Why is that so?", "chosen": " good", "rejected": " bad"}
MESSAGES = tiny.as_messages(ROW)
WHOLE = {side: MESSAGES["prompt"] + MESSAGES[side] for side in ("chosen", "rejected")}
SIDES = {"chosen": " good", "rejected": " bad"}

# Two rows, and the texts that each of them must be trained as.
CASES = {
    "implicit": ([{side: ROW["prompt"] + ROW[side] for side in SIDES}] * 2, [PLAIN] * 2),
    "string prompt and conversations": ([ROW | WHOLE] * 2, [CHAT] * 2),
    "string prompt and messages": ([MESSAGES | {"prompt": ROW["prompt"]}] * 2, [CHAT] * 2),
    "prompt under another name": ([{"question": ROW["prompt"]} | SIDES] * 2, [PLAIN] * 2),
    "messages as JSON text": ([{side: json.dumps(WHOLE[side]) for side in SIDES}] * 2, [CHAT] * 2),
    "ShareGPT": (
        [
            {"conversations": [{"from": "human", "value": ROW["prompt"]}]}
            | {side: {"from": "gpt", "value": ROW[side].strip()} for side in SIDES}
        ]
        * 2,
        [CHAT] * 2,
    ),
    "a verdict": (
        [
            {"prompt": ROW["prompt"], "response_a": " bad", "response_b": " good", "winner": "b"},
            {"prompt": ROW["prompt"], "response_a": " good", "response_b": " bad", "winner": "tie"},
        ],
        [PLAIN] * 2,
    ),
    "ties and weights as text": ([ROW | {"tie": tie, "pair_weight": "2"} for tie in ("false", "true")], [PLAIN] * 2),
    "extra columns": (
        [ROW | {"messages": WHOLE["chosen"], "completion": WHOLE["chosen"], "label": 1, "doc_ids": [3]}] * 2,
        [PLAIN] * 2,
    ),
    "template arguments in some rows": (
        [
            MESSAGES | {"tools": json.dumps(TOOLS), "chat_template_kwargs": {"mood": "calm"}},
            MESSAGES | {"tools": "", "chat_template_kwargs": None},
        ],
        [tuple(f"[clock][calm]{text}" for text in CHAT), CHAT],
    ),
}


def trainer_of(kind, folder, pairs, **options):
    options = {"max_steps": 1, "per_device_train_batch_size": 2, "watch_shortcuts": False} | options
    given = {"train_dataset": pairs, "processing_class": tiny.tokenizer(template=TEMPLATE)}
    if kind == "dpo":
        return RobustDPOTrainer(tiny.policy(), tiny.policy(), tiny.args(RobustDPOConfig, folder, **options), **given)
    return RobustRewardTrainer(tiny.classifier(), tiny.reward_args(folder, **options), **given)


def texts(trainer):
    decode = trainer.processing_class.decode
    return [
        tuple(decode(row.get("prompt_ids", []) + row[f"{side}_ids"]) for side in SIDES) for row in trainer.train_dataset
    ]


@pytest.mark.parametrize("kind", ["reward", "dpo"])
@pytest.mark.parametrize("case", CASES)
def test_a_dataset_is_trained_on_as_the_same_texts_before_and_after_load_pairs(tmp_path, kind, case):
    rows, expected = CASES[case]
    trainer = trainer_of(kind, tmp_path, Dataset.from_list(rows))
    loaded = load_pairs(Dataset.from_list(rows), ties=True)
    assert texts(trainer) == texts(trainer_of(kind, tmp_path, loaded)) == expected
    trainer.train()
    assert trainer.callback_of(MemorizationCallback).table().sort_values("pair_id")["tie"].tolist() == list(
        loaded["tie"]
    )


@pytest.mark.parametrize("kind", ["reward", "dpo"])
def test_a_file_and_a_stream_are_taken_too(tmp_path, kind):
    rows, expected = CASES["a verdict"]
    assert texts(trainer_of(kind, tmp_path, tiny.write_jsonl(tmp_path / "pairs.jsonl", rows))) == expected
    with pytest.raises(RobustRLHFError, match=r"is streamed.*load_pairs first"):
        trainer_of(kind, tmp_path, Dataset.from_list(rows).to_iterable_dataset())
    for case in ("string prompt and conversations", "template arguments in some rows"):
        rows, expected = CASES[case]
        assert texts(trainer_of(kind, tmp_path, Dataset.from_list(rows).to_iterable_dataset())) == expected


@pytest.mark.parametrize("kind", ["reward", "dpo"])
def test_a_negative_weight_is_refused_and_its_pair_named(tmp_path, kind):
    pairs = tiny.pairs(2).add_column("pair_weight", [0.0, -1.0]).add_column("pair_id", ["a", "b"])
    with pytest.raises(RobustRLHFError, match=r"pair_id 'b' has a pair_weight of -1.*swap"):
        trainer_of(kind, tmp_path, pairs)
    with pytest.raises(RobustRLHFError, match="pair_id 'b' has a pair_weight of -1"):
        trainer_of(kind, tmp_path, pairs.to_iterable_dataset()).train()


def test_dpo_finds_the_prompt_of_a_row_that_has_none(tmp_path):
    rows = [ROW, CASES["implicit"][0][0] | {"prompt": None}]
    assert texts(trainer_of("dpo", tmp_path, Dataset.from_list(rows))) == [PLAIN] * 2


def test_dpo_names_the_pair_that_the_chat_template_rejects(tmp_path):
    rows = [MESSAGES, MESSAGES | {"prompt": [{"role": "system", "content": "Be brief."}, *MESSAGES["prompt"]]}]
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('No system turn') }}{% endif %}" + tiny.TEMPLATE
    given = {"train_dataset": Dataset.from_list(rows), "processing_class": tiny.tokenizer(template=strict)}
    with pytest.raises(RobustRLHFError, match=r"pair_id 1 .*No system turn"):
        RobustDPOTrainer(tiny.policy(), tiny.policy(), tiny.args(RobustDPOConfig, tmp_path), **given)


def state_of(*configs):
    return copy.deepcopy([config.to_dict() if hasattr(config, "to_dict") else vars(config) for config in configs])


@pytest.mark.parametrize("kind", ["reward", "dpo"])
def test_the_callers_configs_are_left_as_they_were(tmp_path, policy_path, kind):
    options = {"max_steps": 1, "model_init_kwargs": {"dtype": "float32"}, "max_length": 4096}
    if kind == "reward":
        trainer_class, args = RobustRewardTrainer, tiny.reward_args(tmp_path, chat_template_path="plain", **options)
    else:
        trainer_class, args = RobustDPOTrainer, tiny.args(RobustDPOConfig, tmp_path, **options)
    lora, model = peft.LoraConfig(modules_to_save=["norm"]), launch.ModelConfig(policy_path, use_peft=True)
    before, stream = state_of(args, lora, model), tiny.pairs(8).to_iterable_dataset()
    trainer = trainer_class(policy_path, args=args, train_dataset=stream, peft_config=lora)
    trainer.train()
    getattr(launch, f"{kind}_trainer")(model, args, stream, None)
    assert state_of(args, lora, model) == before
    assert state_of(trainer.args) != before[:1]


def test_grpo_builds_trls_overlong_punishment_for_answers_of_this_length(tmp_path, policy_path, monkeypatch):
    built = []
    monkeypatch.setattr(trl.GRPOTrainer, "save_model", lambda trainer, folder: built.append(trainer))
    data = tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "Q1?"}, {"prompt": "Q2?"}])
    flags = f"--model_name_or_path {policy_path} --dataset_name {data} --output_dir {tmp_path}/out --max_steps 1"
    flags += " --max_completion_length 10 --num_generations 2 --per_device_train_batch_size 2 --watch_drift false"
    flags += " --logging_steps 1 --save_strategy no"
    assert main(["grpo", *flags.split(), "--reward_funcs", "get_soft_overlong_punishment"]) == 0
    assert built[0].reward_funcs[0](completion_ids=[[5] * 8, [5] * 9, [5] * 10]) == [0, -0.5, -1]
