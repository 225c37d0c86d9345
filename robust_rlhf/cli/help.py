"""A command's `--help`. It builds no parser, since one with TRL's flags takes seconds to import."""

import shutil
import textwrap
from collections.abc import Sequence
from pathlib import Path

import yaml

from robust_rlhf.flags import CONFIG_HELP

PAGES = Path(__file__).with_name("command_help.yaml")
FLAGS = Path(__file__).with_name("flag_help.tsv")
"""`python -m tests.cli.flag_help` writes it from the options' own declarations, and a test holds it to them."""
_WIDEST, _INDENT = 110, 28


def short_help(words: Sequence[str]) -> str:
    """What the command that `words` start with is for, an example, and the flags that most users need."""
    pages = yaml.safe_load(PAGES.read_bytes())
    command = next(name for name in (" ".join(words[:2]), words[0]) if name in pages)
    page, width = pages[command], max(2 * _INDENT, min(_WIDEST, shutil.get_terminal_size().columns))
    rows = (line.split("\t") for line in FLAGS.read_text("utf-8").splitlines())
    said = {flag: text for flag, commands, text in rows if command in commands.split(",")}
    layout = textwrap.TextWrapper(width, subsequent_indent=" " * _INDENT, break_on_hyphens=False)
    flags = [layout.fill(f"  --{name}  ".ljust(_INDENT) + said[name]) for name in page["flags"].split()]
    flags += [layout.fill("  --config".ljust(_INDENT) + CONFIG_HELP)]
    rest = f"--help_all lists every flag. The manual's page is docs/{page['manual']}.md."
    example = f"  robust-rlhf {command} {page['example']}"
    return "\n\n".join([textwrap.fill(page["purpose"], width), example, "\n".join(flags), rest])
