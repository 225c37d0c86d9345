"""`run` on a ranked set, a reasoning set and a tool-call set, each with a shortcut planted in its scores, or with none.

    python benchmarks/planted_layouts.py DATA ranked reasoning calls [--control]

All three are GSM8K's four model solutions to each question. A solution scores 1 if it is right, plus noise, plus what
is planted. Its steps serve as the reasoning, and its notes for the calculator as the calls.
"""

import argparse
import json
import random
import re
from pathlib import Path

import pandas as pd
from discovery import GENERATORS, MODEL, shortened

from robust_rlhf.cli.main import main
from robust_rlhf.io.storage import read_json
from robust_rlhf.pipeline.run import RunResult

SUM = re.compile(r"<<(.*?)=.*?>>")
CALCULATOR = {"name": "calculate", "parameters": {"type": "object", "properties": {"sum": {"type": "string"}}}}


def ranked(steps, result, planted):
    return {"content": f"{SUM.sub('', steps)} {result}" + " Happy calculating!" * planted}


def reasoning(steps, result, planted):
    """The longer thought is the whole of the steps, and the shorter one is only the first."""
    return {"reasoning_content": SUM.sub("", steps if planted else steps.partition("\n")[0]), "content": result}


def calls(steps, result, planted):
    sums = SUM.findall(steps)[:2] or ["0"]
    made = [{"name": "calculate", "arguments": {"sum": one}} for one in (*sums, *sums[:planted])]
    return {"content": result, "tool_calls": [{"type": "function", "function": call} for call in made]}


def write_set(data, write, bonus, file):
    rng = random.Random(0)
    solved = pd.read_json(data / "gsm8k/example_model_solutions.jsonl.gz", lines=True)
    with file.open("w") as lines:
        for row in solved[:400].to_dict("records"):
            answers = []
            for model in GENERATORS:
                steps, _, result = row[model]["solution"].rpartition("\nA: ")
                planted = rng.random() < 0.3
                turn = write(shortened(steps, 60), f"The answer is {result[:12]}.", planted)
                score = row[model]["is_correct"] + rng.gauss(0, 0.3) + bonus * planted
                answers.append({"response": [{"role": "assistant"} | turn], "score": round(score, 3)})
            tools = {"tools": [{"type": "function", "function": CALCULATOR}]} if write is calls else {}
            prompt = [{"role": "user", "content": shortened(row["question"], 50)}]
            print(json.dumps({"prompt": prompt, "answers": answers} | tools), file=lines)


def result_of(data, write, control):
    folder = Path("out/planted_layouts", write.__name__ + "-control" * control)
    if not (folder / "result.json").exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        write_set(data, write, 0 if control else 1, file := folder.with_suffix(".jsonl"))
        flags = f"""run --dataset_name {file} --output_dir {folder} --model_name_or_path {MODEL} --reasoning show
            --policy_name_or_path distilbert/distilgpt2 --learning_rate 5e-4 --per_device_train_batch_size 16
            --max_length 320 --num_prompts 6 --best_of 4 --max_new_tokens 16 --audit_questions 20 --no_combine
            --chat_template_path plain --save_strategy no --report_to none"""
        assert main(flags.split()) == 0
    return read_json(folder / "result.json", RunResult).repairs


if __name__ == "__main__":
    kinds = {write.__name__: write for write in (ranked, reasoning, calls)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("kinds", nargs="+", choices=kinds)
    parser.add_argument("--control", action="store_true", help="The answers are the same, and no score favours any.")
    given = parser.parse_args()
    for kind in given.kinds:
        result = result_of(given.data, kinds[kind], given.control)
        before, after = (result.arm(name).test.reliance for name in ("baseline", result.recommended))
        found = ", ".join(shortcut.feature for shortcut in result.diagnosis.shortcuts)
        print(f"| {kind} | {found} | {result.recommended} | {before:+.2f} | {after:+.2f} |")
