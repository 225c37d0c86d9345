"""How earlier releases knew their work, so that it is recognised once, and recorded in the present way from then on.

Each function that returns `Settings` gives only their `earlier` values. None of these hashes may ever change.
"""

import ast
import dis
import hashlib
import inspect
import json
import re
import sysconfig
import textwrap
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, fields, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from torch import nn

from robust_rlhf.columns import plain_name
from robust_rlhf.data.converter import _POINTER
from robust_rlhf.data.verdicts import mirrored
from robust_rlhf.rewards.function import FunctionReward
from robust_rlhf.rewards.pairwise import PairwiseJudge
from robust_rlhf.rewards.process import ProcessReward
from robust_rlhf.rewards.weighted import WeightedSum
from robust_rlhf.scoring.identity import ModelIdentity, adapter_scales, base_of, files_in, saved_weights
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.scoring.reward_identity import built_with, bytecode, reward_identity
from robust_rlhf.scoring.reward_model import RewardModel
from robust_rlhf.settings import ALL_SETTINGS, Settings
from robust_rlhf.storage import fingerprint, write_text
from robust_rlhf.workspace import rows_fingerprint

_IGNORED = tuple(
    "save_ eval_ log load_best_model_at_end push_to_hub report_to resume_from_checkpoint watch_ stop_on_memorization "
    "output_dir run_name project trackio hub_ show_ do_ dataloader_num dataloader_pin dataset_num_proc disable_tqdm "
    "local_rank per_device_eval metric_for greater_is _".split()
)
_IGNORED_LATER = (*_IGNORED, "enable_jit", "ddp_timeout", "skip_memory_metrics", "torch_empty_cache", "include_num")
_KEPT = ("stop_on_memorization", "watch_memorization", "load_best_model_at_end", "metric_for_best_model")
_BY_HARDWARE = "use_cpu bf16 activation_checkpointing gradient_checkpointing pad_to_multiple_of optim".split()
_REFORM_OPTIONS = (
    "selector selected_share searches_per_pair search_rule search_top_k search_alpha search_temperature "
    "search_min_new_tokens search_max_new_tokens search_read_ending search_batch_size good_policy_name_or_path "
    "bad_policy_name_or_path generator_pairs generator_args"
).split()
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]\d{1,3})?")
# The first release hashed every option of the libraries into one key. These were their defaults.
_WERE_NONE = (
    "lr_scheduler_kwargs optim_args optim_target_modules tf32 activation_checkpointing_kwargs "
    "gradient_checkpointing_kwargs torch_compile_backend torch_compile_mode liger_kernel_config neftune_noise_alpha "
    "torch_empty_cache_steps data_seed parallelism_config dataloader_prefetch_factor "
    "dataloader_multiprocessing_context label_names ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers "
    "ddp_static_graph ddp_backend fsdp fsdp_config deepspeed model_init_kwargs chat_template_path eos_token "
    "pad_to_multiple_of center_rewards_coefficient augment shortcut_offset model_name_or_path model_revision "
    "attn_implementation lora_target_modules lora_target_parameters lora_modules_to_save bnb_4bit_quant_storage"
).split()
_WERE_FALSE = (
    "bf16 fp16 bf16_full_eval fp16_full_eval activation_checkpointing gradient_checkpointing torch_compile "
    "use_liger_kernel use_cache auto_find_batch_size prediction_loss_only batch_eval_metrics enable_jit_checkpoint "
    "ignore_data_skip restore_callback_states_from_checkpoint full_determinism dataloader_drop_last "
    "dataloader_persistent_workers trust_remote_code activation_offloading use_peft use_rslora use_dora load_in_8bit "
    "load_in_4bit use_bnb_nested_quant"
).split()
_WERE_TRUE = (
    "average_tokens_across_devices use_cpu dataloader_in_order remove_unused_columns skip_memory_metrics "
    "disable_dropout skip_padding"
).split()
_FIRST_DEFAULTS = {
    **dict.fromkeys(_WERE_NONE),
    **dict.fromkeys(_WERE_FALSE, False),
    **dict.fromkeys(_WERE_TRUE, True),
    "per_device_train_batch_size": 8,
    "num_train_epochs": 3.0,
    "max_steps": -1,
    "learning_rate": 0.0001,
    "lr_scheduler_type": "linear",
    "warmup_steps": 0,
    "optim": "adamw_torch_fused",
    "weight_decay": 0.0,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-08,
    "gradient_accumulation_steps": 1,
    "max_grad_norm": 1.0,
    "label_smoothing_factor": 0.0,
    "include_num_input_tokens_seen": "no",
    "include_for_metrics": [],
    "seed": 42,
    "accelerator_config": {
        "split_batches": False,
        "dispatch_batches": None,
        "even_batches": True,
        "use_seedable_sampler": True,
        "non_blocking": False,
        "gradient_accumulation_kwargs": None,
    },
    "train_sampling_strategy": "random",
    "length_column_name": "length",
    "ddp_timeout": 1800,
    "debug": [],
    "max_length": 1024,
    "pad_token": "<PAD_TOKEN>",
    "tie_weight": 1.0,
    "dtype": "float32",
    "lora_r": 16,
    "lora_alpha": 32,
    "lora_dropout": 0.05,
    "lora_task_type": "CAUSAL_LM",
    "bnb_4bit_quant_type": "nf4",
}


def rows(name: str, data: Any) -> Settings:
    return Settings(earlier={name: partial(row_hashes, data)})


def reward(name: str, scorer: Any, prompt: Any = None) -> Settings:
    return Settings(earlier={name: partial(reward_hashes, scorer, prompt)})


def model(role: str, name: str, revision: str | None = None) -> Settings:
    earlier: dict[str, Any] = dict.fromkeys(("model", "model_name_or_path"), lambda: [name])
    earlier["model weights"] = lambda: [_sampled_files(name)]
    return Settings(earlier=earlier) | _parts(role, partial(_checkpoint, name, revision))


def training(args: Any, features: list[Any]) -> Settings:
    template = getattr(args, "chat_template_path", None)
    options = "per_device_train_batch_size gradient_accumulation_steps model_init_kwargs augment chat_template_path"
    earlier: dict[str, Any] = {option: partial(list, [getattr(args, option, None)]) for option in options.split()}
    earlier["code of the offset's features"] = lambda: [list(map(reward_hash, features))]
    earlier["--chat_template_path"] = lambda: [template and vars(_checkpoint(template))]
    return Settings(earlier=earlier)


def checkpoint(trainer: Any, adapters: Any) -> Settings:
    rewards, injector = getattr(trainer, "reward_funcs", ()), getattr(trainer, "injector", None)

    def prompt() -> Any:
        return next(iter(getattr(trainer, "prompt_rows", trainer.train_dataset))).get("prompt")

    def injected() -> Iterator[str]:
        if injector:
            saved = [one.saved["chosen_ids"][:] for one in injector._plan.sources if isinstance(one.saved, Dataset)]
            yield fingerprint(injector.methods, injector._plan.seed, saved)

    earlier: dict[str, Any] = {"dataset": partial(_sampled_rows, trainer.train_dataset), "augmentation": injected}
    earlier["adapter"] = lambda: [[[getattr(one, name, None) for name in ("r", "lora_alpha")] for one in adapters]]
    earlier["reward"] = lambda: [[(r.head.weight.tolist(), r.penalty) for r in rewards if isinstance(r, RewardModel)]]
    earlier["reward function or model"] = lambda: product(*(reward_hashes(one, prompt()) for one in rewards))
    return Settings(earlier=earlier)


def reward_stage(config: Any, args: Any, options_of: Any, injected: list[str], train: Any, held_out: Any) -> Settings:
    def keys() -> Iterator[str]:
        """Each that this training may have had, depending on the libraries that were installed then."""
        now = options_of(args, lambda name: not name.startswith(_IGNORED)) | options_of(config)
        contents = {"model weights": _sampled_files(config.model_name_or_path or ""), "injected pairs": injected}
        chosen = {name: value for name, value in now.options.items() if name not in now.defaults}
        library = {f.name for kind in type(args).__mro__ if kind.__module__.startswith("trl.") for f in fields(kind)}
        library |= {f.name for f in fields(config)} | _FIRST_DEFAULTS.keys()
        on_this_machine = {name: now.options[name] for name in _BY_HARDWARE if name in now.options}
        candidates = [
            {name: value for name, value in now.options.items() if name in library} | chosen,
            _FIRST_DEFAULTS | chosen | on_this_machine,
            # The default of TRL 1.12.
            _FIRST_DEFAULTS | {"model_revision": "main"} | chosen | on_this_machine,
        ]
        for settings, *data in product(candidates, row_hashes(train), row_hashes(held_out)):
            yield fingerprint(settings | contents, [getattr(args, name) for name in _KEPT], data)

    return Settings(earlier={ALL_SETTINGS: keys}) | rows("dataset", train) | rows("held-out dataset", held_out)


def policy_stage(plan: Any, arm: Any, data: Any, policy: Any, watch: Any) -> Settings:
    def described(scorer: Any) -> Any:
        if isinstance(scorer, RewardModel):
            return _first_model_key(scorer.model), scorer.penalty
        if isinstance(scorer, PairwiseJudge):
            return scorer.model_identity
        return getattr(getattr(scorer, "function", None), "__qualname__", None)

    def keys() -> Iterator[str]:
        answering = {"max_new_tokens": watch.max_new_tokens, "temperature": watch.temperature}
        watched = watch.prompts and fingerprint(watch.prompts, answering, *map(described, (watch.judge, watch.reward)))
        own = [_first_model_key(arm.model), arm.head.weight.tolist(), arm.penalty] if hasattr(arm, "head") else arm
        for content in row_hashes(data):
            yield fingerprint(
                plan.algorithm, plan.settings, own, content, watched or "", _first_model_key(policy.model)
            )

    found = _policy_flags(plan, keys) | _parts("policy", partial(_loaded, policy)) | rows("dataset", data)
    found |= Settings(earlier={n: partial(list, [getattr(watch, n)]) for n in ("max_new_tokens", "temperature")})
    return (
        found
        | reward("reward", arm)
        | reward("judge", watch.judge, data[0]["prompt"])
        | reward("proxy reward", watch.reward)
    )


def adopt_shaped_policy(run: Path, shaped: Reward) -> None:
    """Its record hashes a head that cannot be fitted again to the last bit. So the baseline and the recipe vouch."""
    files = [run / name for name in ("policy-shaped/stage.json", "policy-raw/stage.json", "result.json")]
    if not (shaped.shapings and all(map(Path.exists, [*files, run / "policy-shaped/result.json"]))):
        return
    stage, raw, result = (json.loads(file.read_bytes()) for file in files)
    if (
        stage["format_version"] == raw["format_version"] == 2
        and raw["settings"].get("reward") == fingerprint(reward_hash(shaped.raw))
        and fingerprint(result["shaping"]["recipe"]) == fingerprint(asdict(shaped.shapings[-1]))
    ):
        stage["settings"]["reward"] = fingerprint(reward_identity(shaped))
        write_text(files[0], json.dumps(stage))


def reform(scorer: Any, data: Any, policy: str) -> Settings:
    earlier = {
        "reward model": lambda: [isinstance(scorer, RewardModel) and [_first_model_key(scorer.model), scorer.penalty]],
        "policy": lambda: [[policy, *_sampled_files(policy)]],
    }
    found = Settings(earlier=earlier) | reward("reward", scorer, data[0].get("prompt"))
    return found | rows("data", data) | model("policy", policy)


def generator(plan: Any, pairs: int, data: Any, policy: str) -> Settings:
    def keys() -> list[str]:
        return [fingerprint(plan.settings, pairs, content, *_sampled_files(policy)) for content in row_hashes(data)]

    return _policy_flags(plan, keys) | rows("dataset", data) | model("policy", policy)


def searches(given: Settings, writer: str) -> Settings:
    def keys() -> Iterator[str]:
        if given.options.keys() - given.defaults <= set(_REFORM_OPTIONS):
            yield fingerprint({name: given.options[name] for name in _REFORM_OPTIONS}, _sampled_files(writer))

    return Settings(earlier={ALL_SETTINGS: keys}) | model("writer", writer)


def renamed(parent: Path, prefix: str, settings: Settings) -> Path:
    """The folder that is named for `settings`. One that an earlier release named for them gets that name."""
    folder = parent / f"{prefix}-{settings.key()[:8]}"
    if not folder.exists() and any(parent.glob(f"{prefix}-*")):
        names = settings.earlier.keys() & settings.facts.keys()
        earlier = product(*([(name, value) for value in settings.earlier[name]()] for name in names))
        keys = [replace(settings, facts={**settings.facts, **dict(facts)}).key() for facts in earlier]
        for key in (*keys, *settings.earlier.get(ALL_SETTINGS, list)()):
            if (old := parent / f"{prefix}-{key[:8]}").exists():
                return old.rename(folder)
    return folder


def pool_keys(policy: Any, asked: Any) -> list[str]:
    return [fingerprint(vars(_loaded(policy)), *asked), fingerprint(_first_model_key(policy.model), *asked)]


def row_hashes(data: Any) -> Iterator[str]:
    """As the rows are, and as the loader once gave them: a blank as None, and a column of numerals as numbers."""
    yield rows_fingerprint(data := [dict(row) for row in data])
    for name in data[0].keys() - {"prompt", "chosen", "rejected"} if data else ():
        cells = [None if isinstance(row[name], str) and not row[name].strip() else row[name] for row in data]
        if all(cell is None or (isinstance(cell, str) and _NUMBER.fullmatch(cell)) for cell in cells):
            number = int if all(cell.lstrip("-").isdigit() for cell in filter(None, cells)) else float
            cells = [cell and number(cell) for cell in cells]
        for row, cell in zip(data, cells, strict=True):
            row[name] = cell
    yield rows_fingerprint(data)
    # Nor did a column such as `safer_response_id` follow when the answers changed places.
    if pointers := [name for name in (data[0] if data else ()) if _POINTER.fullmatch(plain_name(name))]:
        for sides in (("0", "1"), ("1", "2"), ("a", "b")):
            yield rows_fingerprint(r | {n: mirrored(r[n], sides) for n in pointers if r.get("swapped")} for r in data)


def reward_hashes(scorer: Any, prompt: Any) -> Iterator[str | None]:
    """A chat model that we did not train had no style. That changed its scores of strings, but not of messages."""
    yield reward_hash(scorer)
    if isinstance(prompt, list):
        yield fingerprint(_described(scorer, frozenset(), has_style=False))


def reward_hash(scorer: Any) -> str | None:
    return None if scorer is None else fingerprint(_described(scorer, frozenset()))


def _described(thing: Any, callers: frozenset[int], has_style: bool = True) -> Any:
    if thing is None or isinstance(thing, str | int | float):
        return thing
    if id(thing) in callers:
        return None
    describe = partial(_described, callers=callers | {id(thing)}, has_style=has_style)

    def each(named: Any) -> dict[str, Any]:
        return {name: describe(value) for name, value in named.items()}

    match thing:
        case tuple():
            return list(map(describe, thing))
        case RewardModel(encoder=encoder, head=head):
            style = encoder.style if has_style else None
            reading = style, encoder.append_eos, encoder.text_pair, thing.max_length, thing.overlong
            chosen = filter(None, [thing._chosen_head, encoder.reasoning != "template" and encoder.reasoning])
            return fingerprint(vars(_loaded(thing)), head.weight.tolist(), head.bias, thing.penalty, reading, *chosen)
        case ProcessReward():
            return fingerprint(
                [vars(_loaded(thing)), thing.aggregate, thing.step_separator, thing.step_token], thing.penalty
            )
        case FunctionReward():
            return fingerprint([reward_hash(thing.function), thing._given_style], thing.penalty)
        case WeightedSum():
            return fingerprint([(describe(r), thing.weights[name]) for name, r in thing.rewards.items()], thing.penalty)
        case Reward() if type(thing)._settings is Reward._settings:
            return fingerprint([describe(type(thing).evaluate), each(built_with(thing))], thing.penalty)
        case object(identity=str(own)):
            return own
        case nn.Module(name_or_path=name):
            return vars(_checkpoint(str(name)))
        case partial():
            return [describe(thing.func), describe(thing.args), each(thing.keywords)]
    if inspect.ismethod(thing):
        return [describe(thing.__func__), each(built_with(thing.__self__))]
    if not inspect.isfunction(thing):
        is_scorer = callable(thing) and not inspect.isclass(thing)
        return [type(thing).__name__, describe(type(thing).__call__), each(built_with(thing))] if is_scorer else None
    used, code = inspect.getclosurevars(thing), thing.__code__
    counters = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_DEREF"}
    constants = each({name: value for name, value in used.nonlocals.items() if name not in counters})
    if Path(code.co_filename).is_relative_to(sysconfig.get_path("purelib")):
        return [thing.__module__, thing.__name__, constants]
    beside = {n: f for n, f in used.globals.items() if inspect.isfunction(f) and f.__module__ == thing.__module__}
    defaults = describe((*(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values()))
    source: Any = bytecode(code)
    with suppress(OSError, SyntaxError):
        if thing.__name__ != "<lambda>":
            source = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(code))))
    return [thing.__name__, source, constants, each(beside), defaults]


def _policy_flags(plan: Any, keys: Any) -> Settings:
    given = {k: v for k, v in plan.settings.items() if not k.startswith((*_IGNORED_LATER, "model_name_or_path"))}
    return Settings(earlier={"set of policy flags": lambda: [given], ALL_SETTINGS: keys})


def _parts(role: str, identity: Callable[[], ModelIdentity]) -> Settings:
    names = ModelIdentity("", "", "").settings(role).facts
    return Settings(earlier={name: partial(lambda n: [identity().settings(role).facts[n]], name) for name in names})


def _checkpoint(name: str, revision: str | None = None) -> ModelIdentity:
    if not (name and Path(name).is_dir()):
        return ModelIdentity(fingerprint(name, revision or "main"), "", "")
    return ModelIdentity.of_files(files_in(Path(name)), vars(_checkpoint(base)) if (base := base_of(name)) else {})


def _loaded(holder: Any) -> ModelIdentity:
    weights = fingerprint(_sampled_weights(holder.model), adapter_scales(holder.model))
    return ModelIdentity.with_tokenizer(weights, holder.tokenizer)


def _first_model_key(model: Any) -> str:
    config = {name: value for name, value in model.config.to_dict().items() if not name.startswith("_")}
    return fingerprint(_sampled_weights(model), str(model.dtype), str(config), adapter_scales(model))


def _sampled_weights(model: Any) -> str:
    weights = saved_weights(model, model.named_parameters())
    samples = (weight.flatten()[:: weight.numel() // 4096 | 1].float().cpu().numpy().tobytes() for weight in weights)
    return hashlib.sha256(b"".join(samples)).hexdigest()


def _sampled_files(name: str) -> list[str]:
    hashes = []
    for file in sorted(Path(name).glob("*.safetensors")):
        data = np.memmap(file, mode="r")
        blocks = (data[len(data) * block // 256 :][:4096].tobytes() for block in range(256))
        hashes.append(hashlib.sha256(b"".join(blocks)).hexdigest())
    return hashes


def _sampled_rows(data: Any) -> Iterator[tuple[int, str]]:
    if isinstance(data, Dataset):
        names = {"prompt", "chosen", "rejected", "tie", "margin", "pair_weight"}.intersection(data.column_names)
        if names.isdisjoint({"prompt", "chosen"}):
            names |= {name for name in data.column_names if name.endswith("_ids")}
        some = data.select(np.linspace(0, len(data) - 1, 10_000, dtype=int)) if len(data) > 10_000 else data
        yield len(data), rows_fingerprint(some.with_format(None).select_columns(list(names)))
