"""Stock TRL and robust_rlhf side by side on HH pairs: time and peak memory.

    python benchmarks/speed.py DATA reward dpo scoring callbacks long --steps 3
    python benchmarks/speed.py DATA reward dpo --batches hh answers single equal --size 1b --steps 20

Each arm has a process of its own, with one thread. The arms take turns, a step at a time and on the same batches, so
that a busy machine slows them alike. Training is `trainer.train()` with TRL's defaults, in float32 on a CPU and bf16
on a GPU. The first step, which warms up the kernels, is left out of the time of a step. The figure for a whole run
is worked out from the measured parts: building the trainer on all the pairs, the steps, and the ending with its save.
"""

import argparse
import io
import json
import multiprocessing
import random
import resource
import tempfile
import time
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import peft
import torch
import transformers
import trl
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import robust_rlhf
from robust_rlhf import RewardModel, RobustDPOTrainer, RobustRewardConfig, RobustRewardTrainer, load_pairs
from robust_rlhf.scoring.attention import BatchPlan
from robust_rlhf.scoring.batching import pad
from robust_rlhf.scoring.encoding import TextEncoder
from robust_rlhf.trainers.callbacks.memorization import final_pairs

GPU = torch.accelerator.is_available()
SMALL = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 2, "num_key_value_heads": 1}
SMALL |= {"num_hidden_layers": 2, "head_dim": 32}
# Random weights in the shapes of Llama 3.2 1B and Llama 3.1 8B. The larger trains with LoRA.
LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256}
SIZES = {
    "1b": LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "head_dim": 64},
    "8b": LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "head_dim": 128},
}
SIDES = {"chosen": "yes", "rejected": "no"}
BATCHES = {
    "hh": "HH, 8 pairs a batch",
    "answers": "HH pairs whose answers are each at least twice as long as the prompt, 8 a batch",
    "single": "the same long answers, one pair a batch, with accumulation over 8",
    "equal": "equal lengths and no shared prompt, 8 pairs a batch",
}


class Turns(transformers.TrainerCallback):
    """Times an arm's turns. A trainer's turn runs from one step's start to the next, so that logging counts too."""

    def __init__(self, own, following):
        self.own, self.following, self.began, self.times = own, following, None, []

    def take(self):
        self.own.acquire()
        self.began = time.process_time(), time.perf_counter()

    def give(self):
        if GPU:
            torch.accelerator.synchronize()
        self.times.append((time.process_time() - self.began[0], time.perf_counter() - self.began[1]))
        self.following.release()

    @contextmanager
    def turn(self):
        self.take()
        yield
        self.give()

    def on_step_begin(self, args, state, control, **kwargs):
        self.give()
        self.take()

    def on_epoch_end(self, args, state, control, **kwargs):
        # What follows the last step, which for our trainers is the final pass, the summary and the card, is a turn too.
        self.give()
        self.take()


def side_by_side(arms):
    """For each arm: the CPU and wall seconds of each turn, and the peak memory in GB."""
    context = multiprocessing.get_context("spawn" if GPU else "fork")
    batons = [context.Semaphore(int(place == 0)) for place in range(len(arms))]
    results = context.SimpleQueue()
    workers = [
        context.Process(target=run_arm, args=(name, arm, Turns(own, following), results))
        for (name, arm), own, following in zip(arms.items(), batons, batons[1:] + batons[:1], strict=True)
    ]
    for worker in workers:
        worker.start()
    while any(worker.is_alive() for worker in workers):
        if any(worker.exitcode for worker in workers):
            for worker in workers:
                worker.kill()
            raise SystemExit("An arm failed.")
        time.sleep(0.5)
    found = dict(results.get() for _ in workers)
    return {name: found[name] for name in arms}


def run_arm(name, arm, turns, results):
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    arm(turns)
    peak = (
        torch.accelerator.max_memory_allocated() if GPU else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    )
    results.put((name, (turns.times, peak / 1e9)))


def show(title, results, weights):
    """`weights` has, for each row of the table, how many times each turn counts."""
    print(f"\n{title}\n{'':30}{'CPU s':>9}{'wall s':>9}{'CPU ratio':>11}{'wall ratio':>12}{'peak GB':>9}")
    for part, counts in weights.items():
        base = None
        for name, (times, peak) in results.items():
            cpu, wall = np.dot(counts, times)
            base = base or (cpu, wall)
            row = f"{cpu:9.2f}{wall:9.2f}{base[0] / cpu:11.2f}{base[1] / wall:12.2f}{peak:9.2f}"
            print(f"{f'{part}: {name}':30}{row}", flush=True)


def parts_of_a_run(steps, pairs):
    """The turns are: building, the first step, the other steps, and the ending. TRL's default is three epochs."""
    others, visits = [1] * (steps - 1), 3 * pairs
    # The ending scored the pairs of these few steps, and that of the whole run would score more.
    ending = final_pairs(visits) / min(8 * steps, final_pairs(8 * steps))
    return {
        "building": [1, 0, *[0] * (steps - 1), 0],
        f"{steps - 1} steps": [0, 0, *others, 0],
        "ending": [0, 0, *[0] * (steps - 1), 1],
        f"3 epochs of {pairs}": [1, 1, *np.multiply(others, (visits / 8 - 1) / (steps - 1)), ending],
    }


def load(flags, auto_class, small=False):
    transformers.set_seed(flags.seed)
    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    sizes = (
        SMALL if small else SIZES.get(flags.size, {}) | ({"num_hidden_layers": flags.layers} if flags.layers else {})
    )
    config = AutoConfig.from_pretrained(flags.model, num_labels=1, pad_token_id=tokenizer.pad_token_id, **sizes)
    dtype = torch.bfloat16 if GPU else torch.float32
    if small or flags.size:
        with torch.accelerator.current_accelerator() if GPU else torch.device("cpu"):
            return auto_class.from_config(config, dtype=dtype), tokenizer
    return auto_class.from_pretrained(flags.model, config=config, dtype=dtype), tokenizer


def train(flags, kind, pairs, options, turns, small=False, prepare=None):
    dpo, extra = issubclass(kind, trl.DPOTrainer), {}
    model, tokenizer = load(flags, AutoModelForCausalLM if dpo else AutoModelForSequenceClassification, small)
    if flags.size == "8b":
        extra["peft_config"] = peft.LoraConfig(r=16, task_type="CAUSAL_LM" if dpo else "SEQ_CLS")
    elif dpo:
        extra["ref_model"] = load(flags, AutoModelForCausalLM)[0]
    config = RobustRewardConfig if kind is RobustRewardTrainer else trl.DPOConfig if dpo else trl.RewardConfig
    with tempfile.TemporaryDirectory() as folder:
        fixed = {"use_cpu": not GPU, "bf16": GPU, "max_steps": flags.steps, "save_strategy": "no", "report_to": "none"}
        args = config(folder, seed=flags.seed, disable_tqdm=True, **fixed | flags.config | options)
        turns.take()
        trainer = kind(model, args=args, train_dataset=pairs, processing_class=tokenizer, callbacks=[turns], **extra)
        trainer.remove_callback(transformers.PrinterCallback)
        if prepare:
            prepare(trainer)
        with redirect_stdout(io.StringIO()):
            trainer.train()
        trainer.save_model()
        turns.give()


def hh_pairs(flags, count, batches="hh"):
    files = sorted(
        Path(flags.data, "hh_rlhf").rglob("*helpful?base*.jsonl*" if batches == "hh" else "*helpful*.jsonl*")
    )
    rows = [row for file in files for row in load_pairs(file).shuffle(flags.seed)]
    tokenize = AutoTokenizer.from_pretrained(flags.model).tokenize

    def fits(row):
        prompt, *answers = (len(tokenize(row[part])) for part in ("prompt", "chosen", "rejected"))
        # Reward training drops the few pairs over TRL's 1,024 tokens, which would leave a last batch short.
        return prompt + max(answers) < 1020 and (batches == "hh" or min(answers) >= 2 * prompt)

    found = [row | {"pair_id": n} for n, row in zip(range(count), filter(fits, rows), strict=False)]
    return datasets.Dataset.from_list(found)


def equal_pairs(flags, count):
    """Each of these words is one token. The two sides differ from their first answer token on."""
    rng, words = random.Random(flags.seed), "the and house water good with time work".split()
    rows = [
        {"prompt": "A"}
        | {side: " ".join(["", first, *rng.choices(words, k=flags.length - 3)]) for side, first in SIDES.items()}
        for _ in range(count)
    ]
    return datasets.Dataset.from_list(rows)


def waste(flags, pairs, size):
    """The limit of what packing can gain in the linear layers, on batches like the trainer's."""
    encoder, padded, distinct = TextEncoder(AutoTokenizer.from_pretrained(flags.model)), 0, 0
    order = torch.randperm(len(pairs), generator=torch.Generator().manual_seed(flags.seed))
    for rows in order.split(size)[8 // size : flags.steps * 8 // size]:
        chosen, rejected = encoder.encode_pairs(list(pairs.select(rows.tolist())))
        plan = BatchPlan(pad(chosen + rejected, 0, torch.device("cpu")))
        padded, distinct = padded + plan.ids.size, distinct + len(plan.layout(share=True).sources)
    return padded / distinct


def training(flags, stock, ours):
    for batches in flags.batches:
        count, size = flags.pairs, 1 if batches == "single" else 8
        pairs = equal_pairs(flags, count) if batches == "equal" else hh_pairs(flags, count, batches)
        options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size}
        arms = {
            "stock": partial(train, flags, stock, pairs, options | flags.stock_config),
            "ours": partial(train, flags, ours, pairs, options),
        }
        show(
            f"{stock.__name__}, callbacks on: {BATCHES[batches]}",
            side_by_side(arms),
            parts_of_a_run(flags.steps, len(pairs)),
        )
        print(f"These batches have {waste(flags, pairs, size):.2f} padded tokens for each distinct one.")


def callbacks(flags):
    """The host's time in our callbacks and in the trainer's logging. It does not depend on the model."""
    steps, spent = 150, []

    def timed(method):
        def call(*args, **kwargs):
            began, output = time.process_time(), method(*args, **kwargs)
            spent.append(time.process_time() - began)
            return output

        return call

    def time_callbacks(trainer):
        trainer.record_batch, trainer.log = timed(trainer.record_batch), timed(trainer.log)
        trainer.callback_handler.on_step_end = timed(trainer.callback_handler.on_step_end)

    torch.set_num_threads(1)
    pairs, alone = hh_pairs(flags, 8 * steps), multiprocessing.Semaphore()
    for interval in (10, 1):
        spent.clear()
        options = {"per_device_train_batch_size": 8, "max_steps": steps, "logging_steps": interval}
        train(flags, RobustRewardTrainer, pairs, options, Turns(alone, alone), small=True, prepare=time_callbacks)
        # The last log holds the final pass, which is no part of a step.
        print(f"With a log every {interval}: {1000 * sum(spent[:-1]) / steps:.1f} ms for each step of 8 HH pairs.")


def long(flags):
    rng = random.Random(flags.seed)
    for rejected in (8000, 7600, 6000, 2000):
        rows = [
            {"chosen_ids": prompt + tokens(rng, 8000 - 30), "rejected_ids": prompt + tokens(rng, rejected - 30)}
            for prompt in (tokens(rng, 30) for _ in range(flags.steps))
        ]
        options = {"per_device_train_batch_size": 1, "max_length": 8000}
        arms = {
            name: partial(train, flags, kind, datasets.Dataset.from_list(rows), options, small=True)
            for name, kind in (("stock", trl.RewardTrainer), ("ours", RobustRewardTrainer))
        }
        steps = {"steps": [0, 0, *[1] * (flags.steps - 1), 0]}
        show(f"A prompt of 30 tokens, in texts of 8000 and {rejected}", side_by_side(arms), steps)


def tokens(rng, count):
    return [rng.randrange(100, 10_000) for _ in range(count)]


def score(flags, how, groups, turns):
    model, tokenizer = load(flags, AutoModelForSequenceClassification)
    model = model.to(torch.accelerator.current_accelerator(), torch.bfloat16) if GPU else model
    reward = RewardModel(model.eval(), tokenizer, skip_padding=how == "ours")
    for prompt, answers in groups:
        with turns.turn(), torch.no_grad():
            if how == "padded":
                rows = reward.encoder.encode([prompt] * len(answers), answers)
                model(**pad(rows, tokenizer.pad_token_id, model.device), use_cache=False)
            else:
                reward.score([prompt] * len(answers), answers)


def scoring(flags):
    """HH has two answers to a prompt, so the 16 are other prompts' answers."""
    pairs = hh_pairs(flags, 16 * flags.steps)
    groups = [(part["prompt"][0], part["chosen"]) for part in pairs.iter(16)]
    arms = {how: partial(score, flags, how, groups) for how in ("padded", "sorted by length", "ours")}
    show(
        f"Scoring 16 answers to each of {flags.steps - 1} prompts",
        side_by_side(arms),
        {"scoring": [0, *[1] * (flags.steps - 1)]},
    )


WORK = {
    "reward": partial(training, stock=trl.RewardTrainer, ours=RobustRewardTrainer),
    "dpo": partial(training, stock=trl.DPOTrainer, ours=RobustDPOTrainer),
    "scoring": scoring,
    "callbacks": callbacks,
    "long": long,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="the folder that holds hh_rlhf/")
    parser.add_argument("work", nargs="+", choices=WORK)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, help="keep only the model's first layers")
    parser.add_argument("--size", choices=SIZES, help="random weights of this size, with --model's tokenizer")
    parser.add_argument("--batches", nargs="+", choices=BATCHES, default=["hh"], help="for reward and dpo")
    parser.add_argument("--config", type=json.loads, default={}, help="TRL's settings for both arms, as JSON")
    parser.add_argument("--stock_config", type=json.loads, default={}, help="and those for the stock arm alone")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--pairs", type=int, default=2000, help="the size of the dataset, for reward and dpo")
    parser.add_argument("--length", type=int, default=256, help="the tokens in each text of equal length")
    parser.add_argument("--seed", type=int, default=0, help="picks the pairs")
    flags = parser.parse_args()
    print(f"{robust_rlhf.__name__} against TRL {trl.__version__}, {flags}")
    for name in flags.work:
        WORK[name](flags)
