import itertools

import pytest
from helpers import DATA, cli_here

from shardcheck.faults.occurrences import faults_seen_in
from shardcheck.suite.collect import collect
from shardcheck.support.keywords import may_select, parse_keywords


def listed(*options):
    return cli_here("list", "--variants", *options).stdout.split()


def test_quick_takes_a_little_of_every_family_and_all_of_your_own():
    quick, whole = listed("--quick"), listed()
    families = lambda ids: {case_id.partition("/")[0] for case_id in ids}
    assert families(quick) == families(whole) and set(quick) < set(whole) and len(quick) < len(whole) / 10
    own = "--no-suite", "--suite", DATA / "troubles.py"
    assert listed("--quick", *own) == listed(*own)


@pytest.mark.parametrize(
    "expression",
    ["rank/", "ANK/sc", "not rank/", "not (rank/ or not axes/)", "rank/ or scalar", "not rank/scalar", "/scalar", ""],
)
def test_a_family_that_is_not_imported_has_no_id_that_matches(expression):
    matches, is_wanted = parse_keywords(expression), may_select(expression)
    for family, variants in itertools.groupby(collect().variants, lambda variant: variant.family):
        assert is_wanted(family) or not any(matches(variant.id) for variant in variants), family


def test_only_the_families_that_a_keyword_can_select_are_collected():
    assert {variant.family for variant in collect(keyword="rank/ or axes/ and not eager").variants} == {"rank", "axes"}


def test_a_variant_that_is_left_to_full_still_runs_by_its_id():
    collection = collect(keyword="rank/")
    usual, spare = collection.variants[0].id, collection.spare[0].id
    assert spare not in listed("-k", "rank/")
    assert listed("-k", f"{usual} or {spare}") == [usual, spare] and listed("-k", spare[1:]) == [spare]
    assert spare in listed("-k", "rank/", "--full")
    assert spare in listed("-k", "rank/", "--mesh", collection.spare[0].mesh.name)


def test_no_mode_and_no_recorded_failure_is_left_to_full():
    collection = collect(keyword="placement/ or vmap/ or manual/ or keras/")
    kept = {(variant.case, variant.mode) for variant in collection.variants}
    assert collection.spare and {(variant.case, variant.mode) for variant in collection.spare} <= kept
    assert not any(faults_seen_in(variant.id) for variant in collection.spare)
