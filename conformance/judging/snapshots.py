"""Snapshot files: named lists of lines, kept under version control and compared on each run."""

import difflib
from pathlib import Path

import msgspec

from ..support.files import as_record, json_text, make_folder, read_json, write_text
from ..support.switches import is_on

Entries = dict[str, list[str]]
UPDATE = "SHARDCHECK_UPDATE_SNAPSHOTS"


class SnapshotChanged(AssertionError):
    """What was measured differs from the snapshot, or the snapshot is missing."""


class _SnapshotFile(msgspec.Struct):
    snapshot: Entries


def read_snapshot(path: str | Path) -> Entries | None:
    """Return the entries of a snapshot file, or None if the file does not exist yet.

    A file that is not a snapshot raises an error, so that an update cannot overwrite it.
    """
    if not Path(path).exists():
        return None
    complaint = f"{path} is not a shardcheck snapshot; name another file, or delete this one"
    return as_record(read_json(path, "snapshot"), _SnapshotFile, complaint).snapshot


def assert_snapshot(path: str | Path, entries: Entries) -> None:
    """Raise `SnapshotChanged` unless the file holds these entries.

    The file is written instead if `SHARDCHECK_UPDATE_SNAPSHOTS` is set, or if it is missing and `CI` is not set.
    """
    __tracebackhide__ = True
    stored = read_snapshot(path)
    if stored == entries:
        return
    if is_on(UPDATE) or (stored is None and not is_on("CI")):
        make_folder(Path(path).parent)
        write_text(path, json_text(_SnapshotFile(entries)))
        return
    if stored is None:
        raise SnapshotChanged(f"the snapshot {path} is missing: run once with {UPDATE}=1 and commit the file")
    changes = []
    for name in {**stored, **entries}:
        if stored.get(name) != entries.get(name):
            before, after = stored.get(name, ["(not in the snapshot)"]), entries.get(name, ["(not measured now)"])
            lines = [line for line in difflib.ndiff(before, after) if line[0] in "+-"]
            changes.append("\n    ".join([f"  {name}", *lines]))
    if len(changes) > 10:
        changes[10:] = [f"  ... and {len(changes) - 10} more"]
    shown = "\n".join(changes)
    raise SnapshotChanged(
        f"the snapshot {path} no longer matches:\n{shown}\nIf this is intended, run once with {UPDATE}=1."
    )
