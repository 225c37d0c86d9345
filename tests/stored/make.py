"""Make a release's sample of stored work. In an empty folder, with that release's checkout on PYTHONPATH:

    python tests/stored/make.py tests/stored/RELEASE

It runs what RELEASE/commands.yaml lists, and writes RELEASE/work.tar.xz. It skips what is done, so run it on TRL 1.12
afterwards to add PPO.
"""

import json
import os
import shlex
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_ASSETS_CACHE=tempfile.mkdtemp(), WANDB_MODE="disabled")

import transformers
import trl
import yaml

from robust_rlhf import RewardModel, as_reward
from robust_rlhf.cli.main import main
from tests import scripted, servers, tiny

CHECKS = """def said(completion):
    return completion if isinstance(completion, str) else completion[-1]["content"]


def score(completions, answer, **columns):
    texts = map(said, completions)
    return [(right.lower() in text.lower()) + 0.05 * len(text.split()) for text, right in zip(texts, answer)]


def brevity(completions, **columns):
    return [-float(len(said(completion))) for completion in completions]
"""
TEXTS = {"prompts": ["Q1?"] * 3, "completions": [" good", " good and so on then also more", " bad well"]}
SCORED = ("run/raw", "run/shaped", "run/recommended", "penalised", "shaped-function")
# Pickles are the libraries' own, and pages are made again from result.json.
LEFT_OUT = (".bin", ".pt", ".pth", ".html", ".lock", ".log", ".pyc")


def write_inputs():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
    tiny.saved("base", tiny.classifier(**sizes), tiny.tokenizer())
    policy = transformers.AutoModelForCausalLM.from_config(tiny.config("llama", tie_word_embeddings=True, **sizes))
    tiny.saved("policy", policy, tiny.tokenizer())
    tiny.write_jsonl(Path("pairs.jsonl"), tiny.pairs(400, length_bias=2.0))
    tiny.write_jsonl(Path("few.jsonl"), tiny.pairs(60, length_bias=2.0, seed=1))
    tiny.write_jsonl(Path("questions.jsonl"), [{"prompt": f"Q{n}?", "answer": "good"} for n in range(8)])
    Path("checks.py").write_text(CHECKS)


def run_commands(commands):
    with scripted.serving() as oracle, servers.listening(servers.judging(lambda case: "Yes")) as judge:
        spec = {"kind": "judge", "model": "judge", "url": f"{judge.url}/v1", "rubric": ["It is correct."]}
        for name, command in commands.items():
            if Path(name, "result.json").exists() or Path(name, "checkpoint-2").exists():
                continue
            if name == "ppo" and not trl.__version__.startswith("1.12"):
                continue
            if name == "audit":
                Path("judge.yaml").write_text(yaml.safe_dump(spec))
            if main([*shlex.split(command.replace("SERVER", oracle.url)), "--output_dir", name]):
                sys.exit(f"{name} failed.")


def interrupt(folder):
    """Leave what a kill after step 2 would."""
    for path in folder.glob("*"):
        if path.name != "checkpoint-2":
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def write_scores():
    scores = {name: as_reward(name).score(**TEXTS, answer=["good"] * 3).tolist() for name in SCORED}
    RewardModel.from_pretrained("run/raw").using(cache="states").score(**TEXTS)
    Path("scores.json").write_text(json.dumps({"texts": TEXTS, "scores": scores}))


def pack(archive):
    with tarfile.open(archive, "w:xz", preset=9) as packed:
        for file in sorted(Path().rglob("*"), key=lambda file: (file.name, file)):
            if file.is_file() and not file.name.endswith(LEFT_OUT):
                entry = tarfile.TarInfo(str(file))
                entry.size = file.stat().st_size
                with file.open("rb") as content:
                    packed.addfile(entry, content)


if __name__ == "__main__":
    release = Path(sys.argv[1])
    if not Path("base").exists():
        write_inputs()
    run_commands(yaml.safe_load((release / "commands.yaml").read_text()))
    for name in ("reward", "dpo", "grpo", "ppo"):
        interrupt(Path(name))
    for name in ("testbed", "real-testbed"):
        for trial in Path(name).glob("*/"):
            shutil.rmtree(trial)
    write_scores()
    pack(release / "work.tar.xz")
