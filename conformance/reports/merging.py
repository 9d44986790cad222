"""Merges the results of `run --shard I/N` into whole runs, and rejects an incomplete or mixed set of shards."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace
from packaging.version import InvalidVersion, Version

from ..errors import UsageError
from ..faults.results import RunResults, Shard

Part = tuple[str, RunResults, Shard]  # The name of a file, its results, and which shard they are.


def _in_common(run: RunResults, shard: Shard) -> dict[str, Any]:
    environment = msgspec.structs.asdict(run.environment)
    return {**environment, "python": "", "settings": "", "shards": shard.count, "selection": shard.selection}


def _require_one_whole(parts: Sequence[Part]) -> None:
    first_name, first, first_shard = parts[0]
    due, by_index = _in_common(first, first_shard), dict[int, str]()
    for name, run, shard in parts:
        if differing := [key for key, value in _in_common(run, shard).items() if due[key] != value]:
            raise UsageError(f"{name} and {first_name} are not parts of one run: they differ in {', '.join(differing)}")
        if shard.index in by_index:
            raise UsageError(f"{name} and {by_index[shard.index]} are both shard {shard.index}: pass only one")
        if not run.complete:
            raise UsageError(f"{name} was cut short: run that shard again")
        by_index[shard.index] = name
    count = first_shard.count
    if missing := [f"{index}/{count}" for index in range(1, count + 1) if index not in by_index]:
        raise UsageError(
            f"shard {', '.join(missing[:20])} of jax {first.environment.jax} is missing: "
            f"pass every shard of the run that {first_name} belongs to"
        )


def _merge(parts: Sequence[Part]) -> RunResults:
    _require_one_whole(parts)
    merged = replace(parts[0][1], shard=None, results=[], promises={}, script_paragraphs=[])
    for _, run, _ in parts:
        offset = len(merged.script_paragraphs)
        merged.results += [replace(result, script=[n + offset for n in result.script]) for result in run.results]
        merged.promises |= run.promises
        merged.script_paragraphs += run.script_paragraphs
    merged.results.sort(key=lambda result: result.id)
    return merged


def _age(run: RunResults) -> Version:
    try:
        return Version(run.environment.jax)
    except InvalidVersion:
        return Version("9999")


def whole_runs(named: Sequence[tuple[str, RunResults]]) -> list[RunResults]:
    """Merge the shards among these named files, and return the runs by target, with the oldest release first."""
    runs, parts = [], dict[tuple[str, ...], list[Part]]()
    for name, run in named:
        if run.shard:
            key = run.environment.jax, run.environment.partitioner, run.environment.setting
            parts.setdefault(key, []).append((name, run, run.shard))
        else:
            runs.append(run)
    return sorted([*runs, *map(_merge, parts.values())], key=lambda run: (run.environment.setting, _age(run)))
