"""Training with an offset for the diagnosed shortcuts, so that the model gains nothing by learning them."""

from robust_rlhf.pipeline.repairs.base import Candidate, Repair
from robust_rlhf.pipeline.repairs.context import RepairContext


class Offset(Repair):
    name, order = "offset", 40

    def apply(self, candidate: Candidate, context: RepairContext) -> Candidate:
        # A column is offset at all its levels, unless one of them is wanted.
        spared = {name.partition("=")[0] for name in context.wanted}
        found = (name if (column := name.partition("=")[0]) in spared else column for name in context.to_erase())
        names = list(dict.fromkeys([*(context.args.shortcut_offset or []), *found]))
        return candidate.after(f"trained with an offset for {', '.join(names)}", config={"shortcut_offset": names})
