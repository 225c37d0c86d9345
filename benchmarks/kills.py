"""SIGKILL each training command at random moments, start it again, and compare it with an unbroken run.

python -m benchmarks.kills reward dpo grpo --kills 20      # and ppo, on TRL 1.12
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests import kills


def moment(output):
    """What the killed run was doing, as its folder shows."""
    if any(output.glob(".partial-checkpoint")):
        return "writing a checkpoint"
    if any(output.glob(".partial-*")) or (output / "model.safetensors").exists():
        return "writing results"
    return "between checkpoints" if any(output.glob("checkpoint-*")) else "before the first checkpoint"


def started(kind, inputs, output):
    process = kills.start(kind, inputs, output)
    kills.wait_until(output.exists, process)
    return process


def trial(kind, inputs, count, rng):
    whole = started(kind, inputs, inputs / kind)
    began = time.monotonic()
    if kills.finish(whole):
        raise SystemExit((inputs / f"{kind}.log").read_text())
    duration, expected = time.monotonic() - began, kills.outcome(inputs / kind)
    moments, same = Counter(), 0
    while moments.total() < count:
        output = Path(tempfile.mkdtemp(dir=inputs), "run")
        process = started(kind, inputs, output)
        process.join(rng.uniform(0, duration))
        process.kill()
        # A run that had already ended does not count.
        if kills.finish(process):
            moments[moment(output)] += 1
            same += kills.finish(kills.start(kind, inputs, output)) == 0 and kills.outcome(output) == expected
    print(
        f"{kind}: {same} of {count} killed runs ended exactly as the unbroken one. Killed {dict(moments)}", flush=True
    )
    return same == count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="+", choices=kills.COMMANDS)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        inputs, rng = kills.make_inputs(Path(folder)), random.Random(flags.seed)
        passed = [trial(kind, inputs, flags.kills, rng) for kind in flags.kinds]
    raise SystemExit(not all(passed))
