"""Training on each pair again with its marks on the other side, to show that a worse answer stays worse with them."""

from robust_rlhf.errors import DataError
from robust_rlhf.features.marks import is_mark_name
from robust_rlhf.pipeline.repairs.base import Candidate, Cost, Plan, Repair
from robust_rlhf.pipeline.repairs.context import RepairContext


class Rebalance(Repair):
    name, order, yields_to = "rebalance", 22, "offset"

    def apply(self, candidate: Candidate, context: RepairContext) -> Candidate:
        if not (names := list(filter(is_mark_name, context.shortcuts))):
            raise DataError("No discovered mark is among the shortcuts.")
        sources = [*candidate.config.get("augment", context.args.augment or []), f"{'+'.join(names)}=1"]
        step = f"trained on each pair again, with {', '.join(names)} on the other side"
        return candidate.after(step, config={"augment": sources})

    def cost(self, plan: Plan) -> Cost:
        return Cost(1.0)
