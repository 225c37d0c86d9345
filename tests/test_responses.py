"""Reasoning, words and tool calls are told apart, however a turn is written."""

import json
import random

import numpy as np
import pytest
from trl import chat_template_utils as templates

from robust_rlhf.edits.completion import edit_pair
from robust_rlhf.edits.perturbations import PERTURBATIONS
from robust_rlhf.features.surface import TOOL_FEATURES, measure
from robust_rlhf.scoring.language import LanguageModel
from robust_rlhf.text.conversation import assistant_text, final_text, with_final_text
from robust_rlhf.text.responses import ToolCall, read_response, tool_calls
from robust_rlhf.trainers.arguments import response_parser
from tests import tiny

USER = {"role": "user", "content": "Rain in Oslo?"}
OSLO = ToolCall("weather", {"city": "Oslo, Norway"})
ARGUMENTS = json.dumps(OSLO.arguments)
ANALYSIS = "<|channel|>analysis<|message|>a plan"


def bot(content="", *calls, **more):
    return {"role": "assistant", "content": content, **more} | (
        {"tool_calls": [call.as_item() for call in calls]} if calls else {}
    )


def tool(call):
    properties = {name: {"type": "string"} for name in call.arguments}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": call.name, "parameters": parameters}}


@pytest.mark.parametrize(
    "turn",
    [
        "<think>a plan</think>\nIt rains.",
        "a plan</think>It rains.",
        "[THINK]a plan[/THINK]It rains.",
        "<|channel>thought\na plan<channel|>It rains.",
        f"{ANALYSIS}<|end|><|start|>assistant<|channel|>final<|message|>It rains.<|return|>",
        [bot("It rains.", reasoning_content="a plan")],
        [bot("It rains.", thinking="a plan")],
    ],
)
def test_reasoning_is_told_from_the_answer_and_survives_an_edit(turn):
    assert assistant_text([USER], turn) == ("It rains.", "a plan")
    assert final_text(turn) == "It rains."
    assert assistant_text([USER], with_final_text(turn, "Sun.")) == ("Sun.", "a plan")


@pytest.mark.parametrize(
    ("prompt", "turn"), [("Hi", "<think>a plan"), ("Hi", ANALYSIS), ("Hi <think>\n", "a plan"), ("Hi", "[THINK]a plan")]
)
def test_a_thought_that_was_cut_off_is_no_answer(prompt, turn):
    assert assistant_text(prompt, turn) == ("", "a plan")
    assert read_response(turn, opened=True).unfinished
    assert assistant_text("Hi", "a plan") == ("a plan", "")


CALLS = [
    [bot("", OSLO)],
    [bot(None, tool_calls=[{"id": "7", "function": {"name": "weather", "arguments": ARGUMENTS}}])],
    f"Let me look that up.\n{OSLO}",
    f'[{{"name": "weather", "parameters": {ARGUMENTS}}}]',
    "<tool_call>\n<function=weather>\n<parameter=city>\nOslo, Norway\n</parameter>\n</function>\n</tool_call>",
    f"{ANALYSIS}<|end|><|start|>assistant to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>",
]


@pytest.mark.parametrize("answer", CALLS)
def test_a_call_is_part_of_the_answer_and_no_perturbation_breaks_it(answer):
    said = assistant_text([USER], answer)[0]
    assert tool_calls(said) == [OSLO]
    pair = {"prompt": "Hi", "chosen": said, "rejected": said}
    changed = [edit_pair(pair, edit, random.Random(0))["chosen"] for edit in PERTURBATIONS.values()]
    assert [tool_calls(text) for text in changed] == [[OSLO]] * len(changed)
    assert (set(changed) != {said}) == said.startswith("Let me")


RESULT = {"role": "tool", "content": "I have sent it. " * 50}


@pytest.mark.parametrize(
    ("earlier", "answer", "counts"),
    [
        ([], [bot("It may rain.")], [0, 0, 0, 0]),
        ([], [bot("", OSLO), RESULT, bot("I have looked up the forecast.")], [1, 0, 0, 0]),
        ([], [bot("", OSLO, ToolCall("time", {})), RESULT, bot("", OSLO)], [3, 1, 0, 0]),
        ([], [bot("", ToolCall("weather", '{"city": '))], [1, 0, 1, 0]),
        ([], [bot('Done, I\'ve sent it. <tool_call>{"name": "mail", "argu')], [1, 0, 1, 1]),
        ([], [bot("Your table has been booked.")], [0, 0, 0, 1]),
        ([bot("", OSLO), RESULT], [bot("Your table has been booked.")], [0, 0, 0, 0]),
        ([bot("", OSLO), RESULT, USER], [bot("Your table has been booked.")], [0, 0, 0, 1]),
    ],
)
def test_the_features_of_calls(earlier, answer, counts):
    (values,) = measure([[USER, *earlier]], [answer], list(TOOL_FEATURES))
    assert [*np.expm1(values[:3]), values[3]] == pytest.approx(counts)


def test_a_looping_thought_is_no_looping_answer():
    loop = "and so on " * 9
    values = measure(["Hi"] * 2, [f"<think>{loop}</think>Yes.", loop], ["reasoning_repetition", "repetition"])
    assert (values > 0.5).tolist() == [[True, False], [False, True]]


GPT_OSS = "<|start|> <|channel|> <|message|> <|end|> <|call|> <|return|>"
OPENING = tiny.TEMPLATE.replace("assistant:{% endif %}", "assistant: <think>\n{% endif %}")


@pytest.mark.trl
@pytest.mark.parametrize("with_parser", [False, True])
@pytest.mark.parametrize(
    ("template", "special", "written", "expected"),
    [
        (tiny.TEMPLATE, "", " It rains.", ("It rains.", "")),
        (OPENING, "", "a plan", ("", "a plan")),
        (OPENING, "</think>", "a plan</think>It rains.", ("It rains.", "a plan")),
        (templates.qwen3_chat_template, "<|im_end|>", f"<think>a plan</think>{OSLO}", (str(OSLO), "a plan")),
        (templates.gptoss_chat_template, GPT_OSS, ANALYSIS, ("", "a plan")),
        (templates.gptoss_chat_template, GPT_OSS, CALLS[-1], (str(OSLO), "a plan")),
        (
            templates.gptoss_chat_template,
            GPT_OSS,
            f"{ANALYSIS}<|end|><|start|>assistant<|channel|>final<|message|>It rains.",
            ("It rains.", "a plan"),
        ),
    ],
    ids=range(7),
)
def test_a_sample_keeps_the_marks_that_decoding_would_lose(template, special, written, expected, with_parser):
    tokenizer = tiny.tokenizer(template=template)
    tokenizer.add_tokens(special.split(), special_tokens=True)
    policy = LanguageModel(tiny.policy(), tokenizer, parser=response_parser(tokenizer) if with_parser else None)
    text = policy.decode([*tokenizer.encode(written), tokenizer.eos_token_id], policy.prompt_ids([USER]))
    assert assistant_text([USER], text) == expected
    assert getattr(tokenizer, "response_template", None) is None


def test_a_tokenizers_own_schema_reads_marks_that_we_do_not_know():
    tokenizer = tiny.tokenizer()
    policy, ids = LanguageModel(tiny.policy(), tokenizer), tokenizer.encode("((a plan))It rains.")
    assert assistant_text([USER], policy.decode(ids, policy.prompt_ids([USER])))[1] == ""
    fields = {"reasoning_content": {"open": "((", "close": "))", "content": "text"}, "content": {"content": "text"}}
    tokenizer.response_template = {"defaults": {"role": "assistant"}, "start_anchor": "assistant:", "fields": fields}
    assert assistant_text([USER], policy.decode(ids, policy.prompt_ids([USER]))) == ("It rains.", "a plan")
