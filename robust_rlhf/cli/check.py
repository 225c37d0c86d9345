"""`robust-rlhf check`."""

from collections.abc import Sequence
from dataclasses import dataclass

from robust_rlhf.auditing.check import check as check_everything
from robust_rlhf.cli import outputs
from robust_rlhf.cli.options import LayoutFlags, SourceFlags, present
from robust_rlhf.cli.outputs import writing_to
from robust_rlhf.data.sources import has_split
from robust_rlhf.features.surface import FeatureSet
from robust_rlhf.flags import FeatureOption, flags_of, option, parse
from robust_rlhf.report.discovery import check_page


@dataclass(kw_only=True)
class CheckFlags(FeatureOption):
    test_dataset_name: str | None = option(
        None, "Test pairs to look for leaks in. The default is the data's own test split."
    )
    dataset_test_split: str = option("test", "The name of that split.")
    watch_columns: list[str] | None = option(None, "Metadata to set against the label too, such as `annotator`.")
    output_dir: str | None = option(None, "Where to write result.json, report.html and marks.json.")


def check(argv: Sequence[str]) -> int:
    named = "max_length", "chat_template_path", "reasoning", "trust_remote_code"
    reading = flags_of(check_everything, *named, model_name_or_path="model")
    source, layout, flags, options = parse("check", [SourceFlags, LayoutFlags, CheckFlags, reading], argv)
    with writing_to(flags.output_dir, outputs.MARKED_REPORT, source, flags, options):
        pairs, loaded = layout.read_source(source)
        test_source = flags.test_dataset_name or source.dataset_name
        if has_split(test_source, flags.dataset_test_split, source.dataset_config):
            held_out = layout.read(test_source, flags.dataset_test_split, source.dataset_config)[0]
        else:
            held_out = layout.read(test_source)[0] if flags.test_dataset_name else None
        features, metadata = FeatureSet.of(flags.features), flags.watch_columns or []
        result = check_everything(pairs, loaded, held_out, features=features, metadata=metadata, **options.arguments)
        present(check_page(result, source.dataset_name), result, flags.output_dir, [f.mark for f in result.marks])
        return int(any(finding.status == "error" for finding in result.findings))
