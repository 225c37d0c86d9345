"""Stock TRL and robust_rlhf side by side on HH pairs: time and peak memory.

    python benchmarks/speed.py DATA reward dpo scoring callbacks long --steps 3

Each arm has a process of its own, with one thread. The arms take turns, a step at a time and on the same batches, so
that a busy machine slows them alike. Training is `trainer.train()` with TRL's defaults, in float32 on a CPU and bf16
on a GPU.
"""

import argparse
import multiprocessing
import random
import resource
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import datasets
import torch
import transformers
import trl
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import robust_rlhf
from robust_rlhf import RewardModel, RobustDPOTrainer, RobustRewardConfig, RobustRewardTrainer, load_pairs
from robust_rlhf.scoring.batching import pad
from robust_rlhf.scoring.encoding import TextEncoder
from robust_rlhf.scoring.packing import Packing

GPU = torch.accelerator.is_available()
SMALL = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 2, "num_key_value_heads": 1}
SMALL |= {"num_hidden_layers": 2, "head_dim": 32}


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
        if self.began:
            self.give()
        self.take()

    def on_epoch_end(self, args, state, control, **kwargs):
        # What follows the last step, which for our trainers is the final pass over all seen pairs, is a turn too.
        self.give()
        self.take()

    def on_train_end(self, args, state, control, **kwargs):
        self.give()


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


def show(title, results, steps=None):
    """With `steps`, the turns after that many are shown apart."""
    print(f"\n{title}\n{'':22}{'CPU s':>9}{'wall s':>9}{'CPU ratio':>11}{'wall ratio':>12}{'peak GB':>9}")
    rows = {name: (times[:steps], peak) for name, (times, peak) in results.items()}
    rows |= {f"{name} + final pass": found for name, found in list(results.items())[1:] if steps}
    base = None
    for name, (times, peak) in rows.items():
        cpu, wall = map(sum, zip(*times, strict=True))
        base = base or (cpu, wall)
        print(f"{name:22}{cpu:9.2f}{wall:9.2f}{base[0] / cpu:11.2f}{base[1] / wall:12.2f}{peak:9.2f}", flush=True)


def load(flags, auto_class, small=False):
    transformers.set_seed(flags.seed)
    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    sizes = SMALL if small else {"num_hidden_layers": flags.layers} if flags.layers else {}
    config = AutoConfig.from_pretrained(flags.model, num_labels=1, pad_token_id=tokenizer.pad_token_id, **sizes)
    if small:
        return auto_class.from_config(config, dtype=torch.float32), tokenizer
    return auto_class.from_pretrained(flags.model, config=config, dtype=torch.float32), tokenizer


def train(flags, kind, pairs, options, turns, small=False):
    dpo = issubclass(kind, trl.DPOTrainer)
    model, tokenizer = load(flags, AutoModelForCausalLM if dpo else AutoModelForSequenceClassification, small)
    extra = {"ref_model": load(flags, AutoModelForCausalLM)[0]} if dpo else {}
    config = RobustRewardConfig if kind is RobustRewardTrainer else trl.DPOConfig if dpo else trl.RewardConfig
    with tempfile.TemporaryDirectory() as folder:
        fixed = {"use_cpu": not GPU, "bf16": GPU, "num_train_epochs": 1, "save_strategy": "no", "report_to": "none"}
        args = config(folder, seed=flags.seed, disable_tqdm=True, **fixed, **options)
        trainer = kind(model, args=args, train_dataset=pairs, processing_class=tokenizer, callbacks=[turns], **extra)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def hh_pairs(flags, count):
    pairs = load_pairs(next(Path(flags.data, "hh_rlhf").rglob("*helpful?base*.jsonl*"))).shuffle(flags.seed)
    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    # Reward training drops the few pairs over TRL's 1,024 tokens, which would leave a last batch short.
    fitting = (
        r for r in pairs if all(len(tokenizer.tokenize(r["prompt"] + r[s])) < 1023 for s in ("chosen", "rejected"))
    )
    return datasets.Dataset.from_list([row for row, _ in zip(fitting, range(count), strict=False)])


def waste(flags, pairs):
    """The limit of what packing can gain in the linear layers, on batches like the trainer's."""
    encoder, padded, distinct = TextEncoder(AutoTokenizer.from_pretrained(flags.model)), 0, 0
    order = torch.randperm(len(pairs), generator=torch.Generator().manual_seed(flags.seed))
    for rows in order.split(8):
        chosen, rejected = encoder.encode_pairs(list(pairs.select(rows.tolist())))
        batch = pad(chosen + rejected, 0, torch.device("cpu"))
        padded, distinct = padded + batch["input_ids"].numel(), distinct + Packing(**batch, decoder=True).size
    return padded / distinct


def training(flags, stock, ours):
    pairs, options = hh_pairs(flags, 8 * flags.steps), {"per_device_train_batch_size": 8}
    print(f"\nThese batches have {waste(flags, pairs):.1f} padded tokens for each distinct one.")
    arms = {name: partial(train, flags, kind, pairs, options) for name, kind in (("stock", stock), ("ours", ours))}
    show(f"{stock.__name__}: {flags.steps} steps of 8 pairs, callbacks on", side_by_side(arms), flags.steps)


def callbacks(flags):
    """What the callbacks cost does not depend on the model, and a small one lets the difference be seen."""
    steps = 150
    pairs, options = hh_pairs(flags, 8 * steps), {"per_device_train_batch_size": 8}
    arms = {
        "stock": partial(train, flags, trl.RewardTrainer, pairs, options, small=True),
        "watched": partial(train, flags, RobustRewardTrainer, pairs, options | {"skip_padding": False}, small=True),
    }
    results = side_by_side(arms)
    show(f"Callbacks alone: {steps} padded steps of a 2-layer model of width 64, with a log every 10", results, steps)
    stock, watched = (sum(cpu for cpu, _ in times[:steps]) / steps for times, _ in results.values())
    print(f"They add {1000 * (watched - stock):.1f} ms to a step of {1000 * stock:.0f} ms.")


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
        show(f"A prompt of 30 tokens, in texts of 8000 and {rejected}", side_by_side(arms), flags.steps)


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
    show(f"Scoring 16 answers to each of {flags.steps} prompts", side_by_side(arms))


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
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0, help="picks the pairs")
    flags = parser.parse_args()
    print(f"{robust_rlhf.__name__} against TRL {trl.__version__}, {flags}")
    for name in flags.work:
        WORK[name](flags)
