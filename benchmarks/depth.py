"""How much of the default run compares values, and how much only traces, compiles or expects an error.

    python benchmarks/depth.py [RESULTS.json]

Nothing is run. A generated variant says itself how far it goes, and a hand-written one is classified by the assertions
in its source. Given the results of `shardcheck run --json`, the script counts only the variants in that file. It then
also says how many of them got as far as comparing values, since a skip, an error or an abort ends a variant early.
"""

import ast
import functools
import inspect
import sys
import textwrap
from collections import Counter
from typing import Any

from shardcheck.faults.results import Result, read_results
from shardcheck.suite.collect import collect
from shardcheck.suite.variants import Variant, as_written
from shardcheck.support.text import table

VALUES = "compares values"
ERROR = "expects an error"  # Most of these also compare the values of a valid call, as a control.
COMPILED = "only compiles"
TRACED = "only traces or lowers"
OTHER = "other"  # Layouts, attributes and imports, and the few values that are compared with `assertEqual`.
DEPTHS = (VALUES, ERROR, COMPILED, TRACED, OTHER)


@functools.cache
def methods_used(suite: Any, function: Any) -> frozenset[str]:
    """Return the names that a method uses on `self`, directly or through the suite's own helpers."""
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"}
    helpers = [vars(suite)[name] for name in names if inspect.isfunction(vars(suite).get(name))]
    return frozenset(names).union(*(methods_used(suite, helper) for helper in helpers))


def depth_of(variant: Variant) -> str:
    """Return the one of `DEPTHS` that the variant is written to check."""
    if trial := variant.trial():
        return VALUES if trial.values else TRACED
    if stack := variant.stack():
        return TRACED if stack.stage == "lowered" else VALUES
    if getattr(variant.function(), "returns_program", False):
        return VALUES
    used = methods_used(variant.suite_class(), as_written(variant.function()))
    if used & {"assertRefused", "assertSomeProcessObjects"}:
        return ERROR
    if used & {"assertSharded", "assertValues"}:
        return VALUES
    return COMPILED if "assertCollectives" in used else OTHER


def reached_the_comparison(result: Result) -> bool:
    return result.status in ("pass", "fail") and result.answer != "refused"


def main(path: str | None) -> None:
    variants = collect().variants
    results = {result.id: result for result in read_results(path).results} if path else {}
    depths = {variant: depth_of(variant) for variant in variants if not path or variant.id in results}
    if not depths:
        raise SystemExit(f"{path} has no variant of the default run")
    counts = Counter((variant.family, depth) for variant, depth in depths.items())
    totals = Counter(depths.values())
    families = sorted({family for family, _ in counts})
    rows: list[list[Any]] = [[family, *(counts[family, depth] for depth in DEPTHS)] for family in families]
    rows.append(["total", *(totals[depth] for depth in DEPTHS)])
    rows.append([f"share of {len(depths)}", *(f"{totals[depth] / len(depths):.1%}" for depth in DEPTHS)])
    print(table([["family", *DEPTHS], *rows], range(1, len(DEPTHS) + 1)))
    if path:
        reached = sum(depth == VALUES and reached_the_comparison(results[each.id]) for each, depth in depths.items())
        print(f"{reached} variants ({reached / len(depths):.1%}) got as far as comparing values in this run")


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else None)
