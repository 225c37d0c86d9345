"""Reads back what the real W&B client wrote in offline mode."""

import json
import struct

import wandb
from wandb.proto import wandb_internal_pb2

_BLOCK, _FILE_HEADER, _CHUNK_HEADER = 32768, 7, 7
_WHOLE, _LAST = 1, 4


def finished_runs(folder):
    """Each run's records."""
    wandb.finish()
    wandb.teardown()
    files = folder.glob("wandb/offline-run-*/*.wandb")
    return [[wandb_internal_pb2.Record.FromString(data) for data in _records(file.read_bytes())] for file in files]


def finished_run(folder):
    """The run's history rows, and the titles of its alerts."""
    (records,) = finished_runs(folder)
    history = [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    return history, [record.alert.title for record in records if record.HasField("alert")]


def _records(log):
    """The file is a LevelDB log: records in chunks that never cross a block."""
    position, pending = _FILE_HEADER, b""
    while position + _CHUNK_HEADER <= len(log):
        if (left := _BLOCK - position % _BLOCK) < _CHUNK_HEADER:
            position += left
            continue
        _, size, kind = struct.unpack_from("<IHB", log, position)
        position += _CHUNK_HEADER + size
        pending += log[position - size : position]
        if kind in (_WHOLE, _LAST):
            yield pending
            pending = b""
