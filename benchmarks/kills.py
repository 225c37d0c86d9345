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


def started(kind, inputs, output, past_setup):
    """Returns once the output folder is there, or with `past_setup`, once the first checkpoint is being written."""
    process = kills.start(kind, inputs, output)
    kills.wait_until(lambda: any(output.glob("*checkpoint*")) if past_setup else output.exists(), process)
    return process


def timed(kind, inputs, output, past_setup):
    process = started(kind, inputs, output, past_setup)
    began = time.monotonic()
    if kills.finish(process):
        raise SystemExit(output.with_suffix(".log").read_text())
    return time.monotonic() - began


def trial(kind, inputs, count, rng):
    durations = [timed(kind, inputs, inputs / f"{kind}-{past_setup}", past_setup) for past_setup in (0, 1)]
    expected, moments, same = kills.outcome(inputs / f"{kind}-0"), Counter(), 0
    while moments.total() < count:
        # Setting up takes most of a tiny run, so only one kill in five may fall there.
        output, past_setup = Path(tempfile.mkdtemp(dir=inputs), "run"), moments.total() % 5 > 0
        process = started(kind, inputs, output, past_setup)
        process.join(rng.uniform(0, durations[past_setup]))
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
