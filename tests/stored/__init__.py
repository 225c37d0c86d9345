"""What released versions wrote. It is never made again: every later version must open it."""

import shlex
import tarfile
from pathlib import Path

import yaml

V1 = Path(__file__).parent / "v1"
F1AE955 = Path(__file__).parent / "f1ae955"


def unpacked(archive, folder):
    with tarfile.open(archive) as packed:
        packed.extractall(folder, filter="data")
    return folder


def command(name):
    """The one that made the folder `name`."""
    return [*shlex.split(yaml.safe_load((F1AE955 / "commands.yaml").read_text())[name]), "--output_dir", name]
