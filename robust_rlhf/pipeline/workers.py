"""One copy of a command for each GPU, or several on the CPU."""

import os
import subprocess
import sys
from collections.abc import Sequence

import torch

from robust_rlhf.errors import TrainingError
from robust_rlhf.flags import Count, checked


@checked
def worker_environments(workers: Count | None, gpus: int) -> list[dict[str, str]]:
    """What each worker's environment adds. By default there is one for each of the `gpus` that this process sees."""
    count = workers or max(1, gpus)
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count))}
    if not gpus:
        return [threads] * count
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    devices = visible.split(",") if visible else [str(number) for number in range(gpus)]
    return [threads | {"CUDA_VISIBLE_DEVICES": devices[worker % gpus].strip()} for worker in range(count)]


def run_workers(argv: Sequence[str], environments: Sequence[dict[str, str]]) -> None:
    """Run `robust-rlhf ARGV` once in each environment, and wait for all."""
    command = [sys.executable, "-m", "robust_rlhf", *argv]
    workers = [subprocess.Popen(command, env=os.environ | added) for added in environments]
    try:
        failed = [code for worker in workers if (code := worker.wait())]
    finally:
        for worker in workers:
            worker.terminate()
    if failed:
        raise TrainingError(
            f"{len(failed)} of {len(workers)} workers failed, with exit code {failed[0]}; their errors are above. "
            "What was finished is kept, and the same command goes on from there."
        )
