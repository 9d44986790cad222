"""The results files of `run` and `fuzz`, as typed records. docs/formats.md describes their fields."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from ..errors import UsageError
from ..judging.errors import Picture
from ..support.files import as_record, read_json
from ..support.imports import installed_version
from ..workers.variables import kept_settings
from ..workers.worker import Worker
from .outcomes import Outcome

STANDINGS = ("pass", "known", "pitfall", "unexpected", "fixed", "skip")
LIBRARIES = ("equinox", "flax", "keras", "optax", "orbax-checkpoint")
FOUND_AT_RUN_TIME = "library"  # The family whose ids follow the functions of each release.
Count = Annotated[int, Meta(ge=1, le=100_000)]


class Environment(Struct, omit_defaults=True):
    jax: str
    jaxlib: str
    python: str
    devices: int
    partitioner: str
    libraries: dict[str, str] | None = None
    asked_partitioner: str | None = None
    target: str = "cpu"
    processes: int = 1
    settings: dict[str, str] = {}

    @classmethod
    def of(cls, worker: Worker) -> "Environment":
        versions = {name: installed_version(name) for name in LIBRARIES}
        return cls(
            **worker.release(),
            libraries={name: version for name, version in versions.items() if version},
            asked_partitioner=worker.partitioner,
            target=worker.target.platform,
            processes=worker.target.processes,
            settings=kept_settings(),
        )

    @property
    def setting(self) -> str:
        """The target, with its processes. Runs are compared only within one."""
        return self.target if self.processes == 1 else f"{self.target}, {self.processes} processes"


class Result(Outcome):
    """An outcome with its id, and with what is known about it."""

    message: str
    id: str
    expected: bool
    seconds: float | None = None
    in_a_used_worker: str = ""
    command: str = ""
    fault: str = ""
    pitfall: bool = False
    reason: str = ""
    workaround: str = ""
    link: str = ""
    function: str = ""  # For `watch`: the function that was checked.
    culprit: str = ""  # For `watch`: the source line that the report blames, with its code.
    script: list[int] = []  # noqa: RUF012 (msgspec copies it)

    @classmethod
    def of(cls, case_id: str, outcome: Outcome) -> "Result":
        """Until something excuses it, a failure is not expected."""
        fields = {name: getattr(outcome, name) for name in Outcome.__struct_fields__}
        return cls(id=case_id, expected=not outcome.failed, **fields)

    @property
    def standing(self) -> str:
        if self.failed and self.expected:
            return "pitfall" if self.pitfall else "known"
        if self.failed:
            return "unexpected"
        return "fixed" if self.status == "pass" and not self.expected else self.status


class Shard(Struct):
    index: Count
    count: Count
    selection: str


class RunResults(Struct, kw_only=True):
    environment: Environment
    complete: bool = True
    shard: Shard | None = None
    worker_peak_bytes: int = 0
    promises: dict[str, str] = {}
    results: list[Result]
    script_paragraphs: list[str] = []
    label: str | UnsetType = UNSET
    values_checked: bool | UnsetType = UNSET
    tests_saw: Environment | UnsetType = UNSET


class FindingRecord(Struct):
    kind: str
    known: bool
    hits: int
    ops: list[str]
    reproducer: str
    transforms: list[str] = []
    mode: str = "auto"
    message: str = ""
    picture: Picture | None = None
    fault: str | None = None
    reason: str | None = None
    replayed: bool = False
    shrink_seconds: float = 0.0
    found_after_cpu_seconds: float = 0.0
    script: str = ""
    site: str = ""


class Dismissal(Struct):
    reason: str
    message: str
    program: dict


class FuzzResults(Struct, kw_only=True):
    environment: Environment
    seed: int = 0
    seconds: float = 0.0
    interrupted: bool = False
    programs: int = 0
    on_several_devices: int = 0
    only_compiled: int = 0
    refused: int = 0
    avoided: int = 0
    stacks: int = 0
    stacks_run: int = 0
    refusals: dict[str, int] = {}
    dismissed: dict[str, int] = {}
    dismissals: list[Dismissal] = []
    replayed: int = 0
    no_longer_failing: list[str] = []
    exercised: dict[str, dict[str, int]] = {}
    ops_not_exercised: list[str] = []
    worker_peak_bytes: int = 0
    findings: list[FindingRecord]


def paragraph_numbers(script: str, paragraphs: dict[str, int]) -> list[int]:
    """Turn a script into a result's `script`, adding its new paragraphs to `paragraphs`.

    Reproducers share most of their text, so a results file stores each paragraph once.
    """
    return [paragraphs.setdefault(paragraph, len(paragraphs)) for paragraph in script.split("\n\n")]


def case_of(case_id: str) -> str:
    return case_id.partition("[")[0]


def family_of(case_id: str) -> str:
    return case_id.partition("/")[0]


def is_trial(case_id: str) -> bool:
    return family_of(case_id) in ("layers", FOUND_AT_RUN_TIME)


def cause_of(result: Result) -> str:
    """What failures of one cause have in common, where no fault is known for them."""
    return result.site or case_of(result.id)


def label_of(run: RunResults | FuzzResults) -> str:
    name = getattr(run, "label", "") or run.environment.jax
    return name if run.environment.setting == "cpu" else f"{name} ({run.environment.setting})"


def tally_by_family(results: Iterable[Result]) -> dict[str, Counter[str]]:
    tallies: dict[str, Counter[str]] = {}
    for result in results:
        tallies.setdefault(family_of(result.id), Counter())[result.standing] += 1
    return dict(sorted(tallies.items()))


def read_any_results(path: str | Path) -> RunResults | FuzzResults:
    document, complaint = read_json(path, "results file"), f"{path} is not a shardcheck results file"
    if "findings" in document:
        return as_record(document, FuzzResults, complaint)
    run, seen = as_record(document, RunResults, complaint), set()
    for result in run.results:
        if result.id in seen:
            raise UsageError(f"{path} lists {result.id} twice: write it again with `shardcheck run --json`")
        if not all(0 <= number < len(run.script_paragraphs) for number in result.script):
            raise UsageError(f'{complaint}: the "script" of {result.id} names a paragraph that it lacks')
        seen.add(result.id)
    return run


def read_results(path: str | Path) -> RunResults:
    run = read_any_results(path)
    if isinstance(run, FuzzResults):
        raise UsageError(f"{path} holds the findings of `fuzz`: write results with `shardcheck run --json`")
    return run
