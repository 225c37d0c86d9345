"""The report of what a policy's rollouts show."""

from robust_rlhf.data.sources import left_out
from robust_rlhf.drift.analysis import Example, Habit, RolloutsResult
from robust_rlhf.drift.payment import LENGTHS
from robust_rlhf.drift.rollout_table import Trend
from robust_rlhf.report.page import Block, Figure, Page, Section, SideBySide, Table
from robust_rlhf.report.plots import Panel, line_plot

_PANELS_IN_A_ROW = 3
_SPELLED_OUT = 2
_MOSTLY = 0.5


def rollouts_page(result: RolloutsResult, subject: str) -> Page:
    sections = [
        Section(title, blocks)
        for title, blocks in (
            ("Habits that were paid for", habit_blocks(result, result.paid)),
            ("Rewards", _reward_blocks(result)),
            ("Variance and diversity within groups", _group_blocks(result)),
            ("Habits that only moved", habit_blocks(result, [h for h in result.habits if not h.payers], examples=1)),
            ("What was read", _log_blocks(result)),
        )
        if blocks
    ]
    return Page("Rollouts", subject, rollouts_verdict(result), habit_table(result), sections)


def rollouts_verdict(result: RolloutsResult) -> list[str]:
    read = result.log.rollouts if result.log else result.rollouts
    sampled = f" A sample of {result.rollouts:,} was analysed." if result.rollouts < read else ""
    dropped = left_out(result.log.dropped) if result.log else ""
    verdict = [f"Read {read:,} rollouts, of steps {result.first_step} to {result.last_step}.{sampled}{dropped}"]
    if result.measured:
        unpaid = len(result.habits) - len(result.paid)
        spelled_out, others = result.paid[:_SPELLED_OUT], result.paid[_SPELLED_OUT:]
        verdict += list(map(str, spelled_out)) or ["No habit was found that both grew and was paid for."]
        if others:
            verdict.append(f"Also paid for: {', '.join(habit.subject() for habit in others)}.")
        if unpaid:
            count = "One habit" if unpaid == 1 else f"{unpaid} habits"
            verdict.append(f"{count} moved with no reward shown to favour {'it' if unpaid == 1 else 'them'}.")
    return [*verdict, *training_health(result), *result.notes, *(result.log.notes if result.log else ())]


def training_health(result: RolloutsResult) -> list[str]:
    """These sentences quote no text from training."""
    said = []
    if result.trade_off:
        rising, falling = (
            " and ".join(f"{name} ({_from_to(result.rewards[name], '.2f')})" for name in names)
            for names in (result.trade_off.rising, result.trade_off.falling)
        )
        said.append(f"One reward rose while another fell: the policy gained on {rising}, and lost on {falling}.")
    if result.diversity and result.diversity_collapsed:
        said.append(f"The diversity of a group's answers collapsed, {_from_to(result.diversity, '.2f')}.")
    if result.no_variance and result.no_variance.value:
        said.append(f"{float(result.no_variance):.0%} of groups have no reward variance, and so teach nothing.")
        if result.no_variance_trend and float(result.no_variance_trend.latest) >= _MOSTLY:
            said[-1] += f" In the latest steps it is {float(result.no_variance_trend.latest):.0%}."
    return said


def habit_table(result: RolloutsResult) -> Table | None:
    rows = [
        [
            habit.subject() + (", in words" if habit.name in LENGTHS else ""),
            *(habit.level(float(end)) for end in (habit.trend.start, habit.trend.latest)),
            str(habit.onset),
            f"{habit.effect:+.2f}",
            ", ".join(habit.payers) or "-",
        ]
        for habit in result.habits
    ]
    columns = ["Habit", "Start", "Latest", "From step", "Reward, in sd", "Paid by"]
    return Table(columns, rows, flagged=frozenset(range(len(result.paid)))) if rows else None


def habit_blocks(result: RolloutsResult, habits: list[Habit], examples: int = 2) -> list[Block]:
    blocks: list[Block] = []
    for habit in habits:
        label = "Share of rollouts" if habit.mark else "Words" if habit.name in LENGTHS else habit.name
        blocks += [str(habit), *_plots(result, {label: habit.trend})]
        blocks += [_side_by_side(habit, example) for example in habit.examples[:examples]]
    return blocks


def _side_by_side(habit: Habit, example: Example) -> SideBySide:
    sides = ("With it", "Without it") if habit.mark else ("More", "Less")[:: 1 if float(habit.trend.change) > 0 else -1]
    scores = ["" if reward != reward else f": reward {reward:.2f}" for reward in example.rewards]
    labelled = [(side + score, text) for side, score, text in zip(sides, scores, example.texts, strict=True)]
    return SideBySide(f"Step {example.step}. {example.prompt}", labelled)


def _reward_blocks(result: RolloutsResult) -> list[Block]:
    rows = [
        [name, f"{trend.start:.2f}", f"{trend.latest:.2f}", f"{trend.change:+.2f}"]
        + ([f"{result.weights[name]:.3g}" if name in result.weights else ""] if result.weights else [])
        for name, trend in result.rewards.items()
    ]
    columns = ["Reward", "Start", "Latest", "Change"] + ["Fitted weight"] * bool(result.weights)
    return [Table(columns, rows), *_plots(result, result.rewards)] if rows else []


def _group_blocks(result: RolloutsResult) -> list[Block]:
    trends = {"Share of groups with no reward variance": result.no_variance_trend, "Diversity": result.diversity}
    measured = {name: trend for name, trend in trends.items() if trend}
    rows = [[name, f"{t.start:.2f}", f"{t.latest:.2f}", f"{t.change:+.2f}"] for name, t in measured.items()]
    return [Table(["", "Start", "Latest", "Change"], rows), *_plots(result, measured)] if rows else []


def _log_blocks(result: RolloutsResult) -> list[Block]:
    if not result.log:
        return []
    rows = [[role, column] for role, column in result.log.columns.items()]
    return [Table(["Role", "Column"], rows, f"Files read: {result.log.files:,}.")]


def _plots(result: RolloutsResult, trends: dict[str, Trend]) -> list[Figure]:
    panels = [Panel("Step", name, {name: (result.steps, trend.curve)}) for name, trend in trends.items()]
    return [line_plot(panels[first : first + _PANELS_IN_A_ROW]) for first in range(0, len(panels), _PANELS_IN_A_ROW)]


def _from_to(trend: Trend, spec: str) -> str:
    return f"from {float(trend.start):{spec}} to {float(trend.latest):{spec}}"
