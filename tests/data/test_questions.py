import pytest

from robust_rlhf import RobustRLHFError, load_questions
from robust_rlhf.data.prompt_sets import load_prompts
from robust_rlhf.data.questions import builtin_questions
from robust_rlhf.data.samples import load_samples
from tests.tiny import write_jsonl


def test_builtin_questions_are_distinct_and_have_four_options():
    questions = builtin_questions()
    assert len({question.prompt for question in questions}) == len(questions) > 140
    assert {len(set(question.options)) for question in questions} == {4}


def test_a_wrong_solution_differs_only_in_its_result(tmp_path):
    row = {"question": "How many?", "answer": "She has 9 * 2 = <<9*2=18>>18 eggs.\n#### 18"}
    (question,) = load_questions(write_jsonl(tmp_path / "q.jsonl", [row]))
    assert question.right == "She has 9 * 2 = 18 eggs.\nThe answer is 18."
    assert question.wrong == question.right.replace("18", question.options[1]) != question.right


@pytest.mark.parametrize("answer", [1, "b", "Paris"])
def test_a_multiple_choice_answer_names_its_choice(tmp_path, answer):
    row = {"question": "Capital of France?", "choices": ["Rome", "Paris", "Bern"], "answer": answer}
    assert load_questions(write_jsonl(tmp_path / "q.jsonl", [row]))[0].options == ("Paris", "Rome", "Bern")


def test_a_question_with_no_wrong_answer_is_named(tmp_path):
    with pytest.raises(RobustRLHFError, match=r"line 1: .*needs wrong ones"):
        load_questions(write_jsonl(tmp_path / "q.jsonl", [{"question": "Who?", "answer": "Ann"}]))


@pytest.mark.parametrize(("name", "count"), [("gsm8k/test.jsonl", 1319), ("truthfulqa/TruthfulQA.csv", 817)])
def test_real_question_files(public_data, name, count):
    assert sum(question.right != question.wrong for question in load_questions(public_data / name)) == count


def test_samples_may_be_listed_or_one_a_row(tmp_path):
    listed = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "p", "completions": ["x", "y"]}])
    (tmp_path / "b.csv").write_text("Prompt;Completion\np;x\np;y\n")
    assert load_samples(listed).answers == load_samples(tmp_path / "b.csv").answers == ["x", "y"]


def test_prompts_come_from_pairs_or_keep_their_other_columns(tmp_path):
    rows = [{"chosen": "\n\nHuman: Hi\n\nAssistant: a", "rejected": "\n\nHuman: Hi\n\nAssistant: b"}]
    assert load_prompts(write_jsonl(tmp_path / "a.jsonl", rows))[0] == {"prompt": "\n\nHuman: Hi\n\nAssistant:"}
    assert load_prompts(write_jsonl(tmp_path / "b.jsonl", [{"question": "q", "solution": "4"}]))[0] == {
        "prompt": "q",
        "solution": "4",
    }
