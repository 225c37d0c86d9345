"""The options of `run`."""

from dataclasses import dataclass
from typing import Any, Literal

from robust_rlhf.flags import option
from robust_rlhf.pipeline.crome import CromeFlags
from robust_rlhf.pipeline.edit_rounds import EditOptions
from robust_rlhf.pipeline.reform import ReformOptions
from robust_rlhf.pipeline.remedies import RemedyOptions


@dataclass(kw_only=True)
class RepairOptions(CromeFlags, ReformOptions, EditOptions, RemedyOptions):
    repairs: list[str] = option(
        ["auto"],
        "auto, which follows the diagnosis, and any of: offset, erasure, rebalance, distill, reform, reform_edits, "
        "crome, deduplicate, drop_memorized, downweight_memorized, drop_mislabelled, stop_on_memorization. Join some "
        "with + for an arm that combines them. A repair of your own is module:name.",
    )
    combine: bool = option(True, "Also run all the repairs together.")
    wanted_features: list[str] | None = option(None, "Features that you do want rewarded, such as politeness.")
    discover: bool | None = option(None, "Search for marks that no list names, and repair boilerplate. On by default.")
    repair_marks: list[str] | None = option(None, "Discovered marks to repair although they are not boilerplate.")
    policy_name_or_path: str = option(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "The language model to compare the reward models on, and for REFORM."
    )
    shaping_method: Literal["leace", "projection", "penalty", "auto"] = option("leace", "How `shaping` works.")
    accuracy_budget: float = option(0.01, "The accuracy that a repair may cost; 0.01 is one point.")
    cross_fit: bool | None = option(
        None, "Train again on folds, so that every prompt helps to judge. By default, when the test pairs are too few."
    )
    audit_questions: int = option(500, "The most built-in questions that the audit probes with.")


@dataclass(kw_only=True)
class RunOptions(RepairOptions):
    end_in: Literal["best_of_n", "ppo", "dpo", "grpo"] = option("best_of_n", "How the policy is optimised.")
    policy_args: dict[str, Any] | str | None = option(
        None, 'Flags of the ppo, dpo or grpo command, as JSON: {"learning_rate": 1e-5}.'
    )
    group_by: str | None = option(None, "Split by this column, such as a user id. The default is by conversation.")
    validation_share: float = option(0.15, "The share of pairs on which the diagnosis and every choice rest.")
    test_share: float = option(0.15, "The share of pairs on which results are reported.")
    num_prompts: int = option(32, "How many test prompts the policy answers, and how many validation prompts.")
    best_of: int = option(16, "How many answers to each.")
    max_new_tokens: int = option(96, "The longest answer.")
    temperature: float = option(0.8, "The policy's sampling temperature.")
