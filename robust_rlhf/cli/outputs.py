"""What each command writes, and the check of its output folder that comes before any work."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from robust_rlhf.cli.console import LOG_FILE, LOG_MARK, logging_to
from robust_rlhf.errors import ConfigError
from robust_rlhf.outputs import (
    Output,
    Outputs,
    is_generated_pairs,
    is_stamped_table,
    marked,
    record,
    require_replaceable,
)
from robust_rlhf.scoring.identity import base_of
from robust_rlhf.scoring.processes import is_main, join, on_main
from robust_rlhf.scoring.reward_model import holds_only_a_reward_model
from robust_rlhf.workspace import claimed

# The flags that can name a file or folder which is read, besides those that end in `name_or_path`.
_INPUT_FLAGS = (
    "dataset_name test_dataset_name datasets questions benchmark samples checkpoints judge style_panel augment oracle "
    "oracle_prompts regression_set scores runs chat_template_path stand_in reward_model_path sft_model_path"
).split()
_MODEL_FILES = (
    "config.json generation_config.json model*.safetensors* adapter_config.json adapter_model.safetensors "
    "tokenizer.json tokenizer_config.json chat_template.jinja training_args.bin"
).split()
# These only report on something else, so any command may write its own report over theirs.
_REPORTS = ("CheckResult", "AuditResult", "RankingResult", "DriftResult", "BestOfNResult", "DiscoveryResult")
_NEVER, _TABLE = Output(lambda path: False), Output(is_stamped_table)
_STAGE = Output(lambda path: (path / "stage.json").exists())


def report(*formats: str) -> Outputs:
    # The first release's pages have only the second mark.
    page = marked(b'name="generator" content="robust-rlhf"', b"color: #1d2430; background: #fff; max-width: 58rem")
    return {"result.json": record(*formats, *_REPORTS), "report.html": page}


def _is_testbed_policy(folder: Path) -> bool:
    config = folder / "config.json"
    return config.exists() and json.loads(config.read_bytes()).get("hidden_size") == 48


def _beside(pattern: str, output: Output) -> Output:
    """A file that has no mark of its own, and is ours if its neighbour is."""
    return Output(lambda path: any(map(output.is_ours, path.parent.glob(pattern))))


def _trained_here(path: Path) -> bool:
    signs = {"result.json": record("TrainingResult"), "robust_rlhf.json": record("CheckpointNotes")}
    signs |= {
        "drift.json": record("DriftResult"),
        "memorization.parquet": _TABLE,
        "checkpoint-*/work.json": record("Work"),
    }
    return any(_beside(pattern, sign).is_ours(path) for pattern, sign in signs.items())


_POOL, _WORK = record("SamplePool"), {"work.json": record("Work")}
_GENERATED = {"pairs.jsonl": Output(is_generated_pairs)}
_SAVED_WHOLE = Output(holds_only_a_reward_model)
# A command that has this among its outputs keeps the libraries off the console. A kill may leave the log empty.
_LOG = {LOG_FILE: Output(lambda path: marked(LOG_MARK.encode()).is_ours(path) or not path.stat().st_size)}

REPORT = report()
_MARKS = {"marks.json": record("Marks")}
MARKED_REPORT = {**REPORT, **_MARKS}
ROLLOUTS = report("RolloutsResult")
BEST_OF_N = {**REPORT, "samples.json": _POOL}
SHAPE = {**report("ShapeResult"), **dict.fromkeys(_MODEL_FILES, _beside("robust_rlhf.json", record("CheckpointNotes")))}
SHAPE |= {"reward.json": record("SavedReward")}
CROME = {**report("CromeResult"), **_GENERATED, "replies.sqlite": marked(b"SQLite format 3")}
REFORM = {**report("ReformResult"), **_GENERATED, **_WORK, "selection-*.json": record("Selection")}
REFORM |= dict.fromkeys(("policy-good", "policy-bad", "retrained"), _STAGE) | _LOG
_FOUND = {**_GENERATED, "regression.jsonl": Output(is_generated_pairs)}
EDITS = {**report("EditRoundsResult"), **_FOUND, "model-[0-9]*": _STAGE, **_LOG}
EDITS |= {"round-*-????????": Output(inside={**_FOUND, "round.json": record("EditRound")})}
ESTIMATE = {**report("MemorizationResult"), "scores.parquet": _TABLE, "listed_pairs.csv": marked(b'"listed_as"')}
ENSEMBLE = {**ESTIMATE, **_WORK, "tokens.parquet": _TABLE, "states.parquet": _TABLE}
ENSEMBLE |= {"members/*/*.parquet": _TABLE}
REMEDIES = {**report("RemediesResult"), **_WORK, "fold-*/*/*.parquet": _TABLE}
REPAIRED = {**report("RepairedPairs"), "pairs.parquet": _beside("result.json", record("RepairedPairs"))}
_ARMS = {"raw": _STAGE, "shaped": _SAVED_WHOLE, "recommended": _SAVED_WHOLE}
_ARMS |= {"arms/*": Output(lambda path: path.name == "earlier" or _STAGE.is_ours(path))}
_ARMS |= {"candidate": _SAVED_WHOLE, "folds/*/raw": _STAGE, "folds/*/arms/*": _ARMS["arms/*"]}
_ARMS |= {"split.json": record("RunSplit")}
_ARMS |= {**_MARKS, "discovery.json": record("RunDiscovery")}
_ARMS |= {"crome": Output(inside=CROME), "reform-????????": Output(inside=REFORM), "reform_edits": Output(inside=EDITS)}
RUN = {**report("RunResult"), **_ARMS, "samples.json": _POOL, "validation_samples.json": _POOL}
RUN |= {f"policy-{arm}": _STAGE for arm in ("raw", "shaped", "recommended", "offset")} | _LOG
DEMO = {**RUN, "policy": Output(_is_testbed_policy)}
TESTBED = {**report("TestbedResult", "RealTestbedResult"), **dict.fromkeys(("policy", "policy-unseen"), DEMO["policy"])}
TESTBED |= {"seed-*/*samples*.json": _POOL, **{f"seed-*/*/{name}": output for name, output in _ARMS.items()}}
TESTBED |= _LOG


def training(command: str, args: Any) -> Outputs:
    outputs = {**report("TrainingResult"), **dict.fromkeys([*_MODEL_FILES, "best"], Output(_trained_here))}
    # A reward model and a policy never share a folder: one would be read with the other's notes.
    notes, drift = (record("CheckpointNotes"), _NEVER) if command == "reward" else (_NEVER, record("DriftResult"))
    outputs |= {"robust_rlhf.json": notes, "drift.json": drift, "memorization.parquet": _TABLE}
    outputs |= {"card.json": record("CardFacts")}
    if args.save_strategy != "no" or args.push_to_hub:
        # TRL then writes its card anew.
        outputs["README.md"] = marked(b"generated_from_trainer", b"robust-rlhf", b"library_name: peft")
    if args.save_strategy != "no":
        # Whoever resumes a run of stock TRL hands its checkpoints over.
        resumed = bool(args.resume_from_checkpoint)
        outputs["checkpoint-[0-9]*"] = Output(lambda path: resumed or (path / "work.json").exists())
    return outputs


def check_output(folder: str | Path, outputs: Outputs, *flags: Any) -> None:
    """Fail now, and not after the work. `flags` are the command's parsed flags, which name its inputs."""
    folder, inputs = Path(folder), list(_inputs(flags))
    if (folder / "stage.json").exists():
        raise ConfigError(f"{folder} is a stage of a longer run, which needs it as it is. Choose another --output_dir.")
    if outputs.keys() & {"pairs.jsonl", "pairs.parquet"} and folder.resolve() in map(Path.resolve, inputs):
        raise ConfigError(f"{folder} is an input, and new pairs would be mixed into it. Choose another --output_dir.")
    model_files = [file for path in inputs for name in (*_MODEL_FILES, "reward.json") for file in path.glob(name)]
    require_replaceable(folder, outputs, [*inputs, *model_files])
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


@contextmanager
def writing_to(folder: str | Path | None, outputs: Outputs, *flags: Any) -> Iterator[None]:
    """Join the launch's other processes, check `folder`, and hold it against other runs. Every process must call it."""
    join()
    with ExitStack() as held:

        def claim() -> None:
            if folder:
                check_output(folder, outputs, *flags)
                held.enter_context(claimed(folder))

        on_main(claim)
        if folder and LOG_FILE in outputs:
            held.enter_context(logging_to(Path(folder, LOG_FILE) if is_main() else None, *flags))
        yield


def _inputs(flags: tuple[Any, ...]) -> Iterator[Path]:
    for name, value in (item for given in flags for item in vars(given).items()):
        if name in _INPUT_FLAGS or name.endswith("name_or_path"):
            for item in value if isinstance(value, list) else [value]:
                # An entry of a mixture has a path, and a source to inject may have a ratio after it.
                text = str(getattr(item, "path", item) or "")
                for place in filter(None, dict.fromkeys([text, text.rpartition("=")[0], base_of(text)])):
                    if (path := Path(place).expanduser()).exists():
                        yield path
