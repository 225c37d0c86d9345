"""`robust-rlhf check`."""

from collections.abc import Sequence
from dataclasses import dataclass

from robust_rlhf.auditing.check import check as check_everything
from robust_rlhf.cli import outputs
from robust_rlhf.cli.options import LayoutFlags, SourceFlags, present
from robust_rlhf.cli.outputs import writing_to
from robust_rlhf.data.sources import has_split
from robust_rlhf.features.surface import FeatureSet
from robust_rlhf.flags import FeatureOption, option, parse
from robust_rlhf.report.check import check_page
from robust_rlhf.scoring.encoding import Reasoning


@dataclass(kw_only=True)
class CheckFlags(FeatureOption):
    test_dataset_name: str | None = option(
        None, "Test pairs to look for leaks in. The default is the data's own test split."
    )
    dataset_test_split: str = option("test", "The name of that split.")
    watch_columns: list[str] | None = option(None, "Metadata to set against the label too, such as `annotator`.")
    model_name_or_path: str | None = option(None, "Also check lengths, special tokens and the template.")
    max_length: int = option(1024, "The length that training will use.")
    chat_template_path: str | None = option(None, "A template file, a model to take one from, or `plain`.")
    reasoning: Reasoning = option("template", "Whether the reward model will read an answer's reasoning.")
    trust_remote_code: bool = option(False, "Allow the model's own code to run.")
    output_dir: str | None = option(None, "Where to write result.json, report.html and marks.json.")


def check(argv: Sequence[str]) -> int:
    source, layout, flags = parse("check", [SourceFlags, LayoutFlags, CheckFlags], argv)
    with writing_to(flags.output_dir, outputs.MARKED_REPORT, source, flags):
        pairs, loaded = layout.read_source(source)
        test_source = flags.test_dataset_name or source.dataset_name
        if has_split(test_source, flags.dataset_test_split, source.dataset_config):
            held_out = layout.read(test_source, flags.dataset_test_split, source.dataset_config)[0]
        else:
            held_out = layout.read(test_source)[0] if flags.test_dataset_name else None
        result = check_everything(
            pairs,
            loaded,
            held_out,
            features=FeatureSet.of(flags.features),
            metadata=flags.watch_columns or [],
            model=flags.model_name_or_path,
            max_length=flags.max_length,
            chat_template_path=flags.chat_template_path,
            trust_remote_code=flags.trust_remote_code,
            reasoning=flags.reasoning,
        )
        present(check_page(result, source.dataset_name), result, flags.output_dir, [f.mark for f in result.marks])
        return int(any(finding.status == "error" for finding in result.findings))
