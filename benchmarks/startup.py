"""CPU seconds of the commands that need no model, each in a new process, on a small input and with its report written.

python benchmarks/startup.py
"""

import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

RUNS = 3
COMMANDS = (
    "audit --reward_funcs rewards:wordy --output_dir audit",
    "discover --reward_funcs rewards:wordy --dataset_name pairs.jsonl --output_dir discover",
    "check --dataset_name pairs.jsonl --output_dir check",
    "rollouts --dataset_name rollouts.jsonl --output_dir rollouts",
    "--help",
    "audit --help",
    "run --help",
    "memorization compare --help",
)
_REWARD = """def wordy(completions, trainer_state, **columns):
    return [len(str(text)) / 100 + ("Hope this helps" in str(text)) + trainer_state.global_step for text in completions]
"""
_WORDS = "the a river stone bright slow window garden paper cloud engine music north table".split()


def write_inputs(folder: Path) -> None:
    """A reward function, 200 pairs, and a log of 320 rollouts that grow longer."""
    generator = random.Random(0)

    def sentence(words: int) -> str:
        return " ".join(generator.choices(_WORDS, k=words)).capitalize() + "."

    pairs = [
        {"prompt": sentence(8), "chosen": sentence(12) + " Hope this helps!" * (row % 3 == 0), "rejected": sentence(10)}
        for row in range(200)
    ]
    rollouts = [
        {
            "step": row // 16,
            "prompt": f"Q{row // 4}",
            "completion": sentence(8 + row // 64),
            "reward": generator.random(),
        }
        for row in range(320)
    ]
    for name, rows in {"pairs": pairs, "rollouts": rollouts}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "rewards.py").write_text(_REWARD)


def cpu_seconds(command: str, folder: str) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, "-m", "robust_rlhf", *command.split()], cwd=folder, check=True, capture_output=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(Path(folder))
        for command in COMMANDS:
            seconds = statistics.median(cpu_seconds(command, folder) for _ in range(RUNS))
            print(f"| `{command.split(' --output_dir')[0]}` | {seconds:.2f} |", flush=True)
