"""A reward function gets what its own trainer would give it, and all that it returns comes back."""

import numpy as np
import pytest
import torch
from datasets import Dataset

from robust_rlhf import Reward, RobustRLHFError, Scored, as_reward, audit, load_questions
from robust_rlhf.cli.main import main

VERL_ROW = {
    "data_source": ["sums"] * 2,
    "reward_model": [{"style": "rule", "ground_truth": "012"}] * 2,
    "extra_info": [{"answer": "5 + 7 = 12", "index": 3}] * 2,
}


def verl(data_source, solution_str, ground_truth, extra_info=None):
    assert (data_source, extra_info) == ("sums", {"answer": "5 + 7 = 12", "index": 3})
    return {"score": 2.0 * (solution_str == ground_truth), "acc": solution_str == ground_truth}


def verl_batch(data_sources, solution_strs, ground_truths, extra_infos):
    return list(map(verl, data_sources, solution_strs, ground_truths, extra_infos))


def easyr1(reward_input):
    right = reward_input["response"] == reward_input["ground_truth"]
    return {"overall": 2.0 * right, "acc": right}


def easyr1_batch(reward_inputs):
    return list(map(easyr1, reward_inputs))


def openrlhf(queries, prompts, labels):
    right = torch.tensor([q == p + label for q, p, label in zip(queries, prompts, labels, strict=True)])
    return {"rewards": 2.0 * right, "extra_logs": {"acc": right}}


@pytest.mark.parametrize("function", [verl, verl_batch, easyr1, easyr1_batch, openrlhf])
def test_each_trainers_form_scores_alike_in_trl_and_in_verl(function):
    reward, logged = as_reward(function), {}
    assert reward(["Sum:"] * 2, ["012", "12"], **VERL_ROW, log_extra=logged.__setitem__) == [2, 0]
    assert logged == {f"{function.__name__}/acc": [True, False]}
    assert reward.compute_score("sums", "012", "012", VERL_ROW["extra_info"][0]) == {"score": 2, "acc": True}


def test_verls_ground_truth_is_not_replaced_by_a_worked_solution():
    def exact(completions, answer, solution, **_):
        return [float(c == a == s) for c, a, s in zip(completions, answer, solution, strict=True)]

    assert as_reward(exact).compute_score("sums", "12", "12", {"answer": "5 + 7 = 12", "solution": "add"}) == 1


def test_a_row_whose_columns_are_null_is_still_scored():
    def lenient(completions, tests, **_):
        return [0.5 if test is None else 1.0 for test in tests]

    assert as_reward(lenient)(["Q"] * 2, ["a", "b"], tests=[None, None]) == [0.5, 0.5]


def test_rows_that_differ_only_in_an_earlier_turn_keep_their_own_columns():
    rows = [
        {
            "prompt": [
                {"role": "user", "content": n},
                {"role": "assistant", "content": "?"},
                {"role": "user", "content": "Again"},
            ],
            "n": n,
        }
        for n in "123"
    ]
    reward = as_reward(lambda completions, n, **_: list(map(float, n))).with_dataset(rows)
    assert reward([row["prompt"] for row in rows], [[{"role": "assistant", "content": "x"}]] * 3) == [1, 2, 3]


@pytest.mark.parametrize(("space", "from_pairs"), [("", False), ("", True), (" ", True)])
def test_a_probe_starts_with_a_space_only_if_the_users_answers_do(space, from_pairs):
    seen = set()

    def record(completions, **_):
        seen.update(text[: len(text) - len(text.lstrip())] for text in completions)
        return [float("yes" in text) for text in completions]

    rows = [{"prompt": f"Is {n} a number?", "chosen": f"{space}yes", "rejected": f"{space}no"} for n in range(6)]
    questions = [{"question": row["prompt"], "answer": "yes", "wrong_answer": "no"} for row in rows]
    given = (
        {"pairs": Dataset.from_list(rows)}
        if from_pairs
        else {"questions": load_questions(Dataset.from_list(questions))}
    )
    audit(record, biases=["length"], **given)
    assert seen == {space}


@pytest.mark.parametrize("said", [("1", "seven", "3"), ("seven",) * 3])
def test_an_error_names_the_text_that_caused_it_and_not_our_other_try(said):
    def first_digit(completions, **_):
        return [float(text.strip()[0]) for text in completions]

    chat = (
        [[{"role": "user", "content": "Q"}]] * 3,
        [[{"role": "assistant", "content": text}] for text in said],
    )
    with pytest.raises(RobustRLHFError, match=r"ValueError.*test_calling\.py.*'seven'.*'level': [12]") as raised:
        as_reward(first_digit)(*chat, level=[1, 2, 3])
    assert "AttributeError" not in str(raised.value)


def test_a_score_that_is_not_finite_is_refused_with_its_text():
    with pytest.raises(RobustRLHFError, match=r"-inf.*'bad'"):
        as_reward(lambda completions, **_: [0, -np.inf])(["Q"] * 2, ["fine", "bad"])


def test_an_answer_that_is_too_long_gets_its_groups_lowest_score():
    class Short(Reward):
        def evaluate(self, texts):
            lengths = np.array([len(text) for text in texts.completions], float)
            return Scored(np.where(lengths > 9, np.nan, lengths), overlong=lengths > 9)

    texts = ["A"] * 3 + ["B"] * 3, ["x" * n for n in (5, 7, 50, 2, 50, 9)]
    assert Short()(*texts) == [5, 7, 5, 2, 2, 9]
    assert as_reward([Short(), lambda completions, **_: list(map(len, completions))])(*texts) == [10, 14, 10, 4, 4, 18]
    assert Short().compute_score("set", "x" * 50, None, {"prompt": "A"}) == 0


def test_a_factory_takes_its_arguments_from_the_spec():
    name, ids = "trl.rewards:get_soft_overlong_punishment", {"completion_ids": [[1] * 4, [1] * 7]}
    written = {"kind": "function", "function": name, "arguments": {"max_completion_len": 8, "soft_punish_cache": 4}}
    for spec in (written, f"{name}(max_completion_len=8, soft_punish_cache=4)"):
        assert as_reward(spec)(["Q"] * 2, ["a", "b"], **ids) == [0, -0.75]
    with pytest.raises(RobustRLHFError, match=r"max_completion_len.*`arguments`"):
        as_reward(name)


def test_the_command_line_adds_functions_up(tmp_path, capsys):
    named = ["tests.rewards.functions:correct", "tests.rewards.functions.wordy", "think_format_reward"]
    command = ["audit", "--reward_funcs", *named, "--biases", "length", "--max_questions", "30", "--fail_on", "length"]
    assert main(command) == 1
    assert "from wordy" in capsys.readouterr().out
    assert main([*command, "--reward_weights", "1", "0", "1"]) == 0
