"""The `-k` expression: parts of ids, joined as in pytest by and, or, not and parentheses."""

import re
from collections.abc import Callable

from ..errors import UsageError

Matcher = Callable[[str], bool]
_Truth = Callable[[str], float]  # 0, MAYBE or 1.
MAYBE = 0.5
MAX_WORDS = 10_000
MAX_NESTING = 50


def parse_keywords(expression: str) -> Matcher:
    truth = _parse(expression, lambda word, case_id: float(word in case_id.lower()))
    return lambda case_id: truth(case_id) == 1


def may_select(expression: str) -> Matcher:
    """Returns a test of whether any id in a family can match, given only the family's name.

    This works because an id has one slash, which ends the name of its family.
    """
    could_be_in = lambda word, family: "/" not in word or family.endswith(word.partition("/")[0])
    truth = _parse(expression, lambda word, family: MAYBE if could_be_in(word, family) else 0)
    return lambda family: truth(family) > 0


def _parse(expression: str, truth_of: Callable[[str, str], float]) -> _Truth:
    tokens = re.findall(r"[()]|[^\s()]+", expression)
    if len(tokens) > MAX_WORDS or sum(token in ("(", "not") for token in tokens) > MAX_NESTING:
        raise UsageError(
            f"-k is too long: use at most {MAX_WORDS} words, with {MAX_NESTING} of `(` and `not` among them"
        )
    malformed = UsageError(
        f"-k {expression!r} is malformed: join parts of ids with and, or, not, as in 'vmap and not 3x4'"
    )

    def take(token: str) -> bool:
        return tokens[:1] == [token] and bool(tokens.pop(0))

    def chain(word: str, operand: Callable[[], _Truth], combine: Callable) -> _Truth:
        parts = [operand()]
        while take(word):
            parts.append(operand())
        return lambda text: combine(part(text) for part in parts)

    def alternatives() -> _Truth:
        return chain("or", lambda: chain("and", term, min), max)

    def term() -> _Truth:
        if take("not"):
            inner = term()
            return lambda text: 1 - inner(text)
        if take("("):
            inner = alternatives()
            if not take(")"):
                raise malformed
            return inner
        if not tokens or tokens[0] in ("and", "or", ")"):
            raise malformed
        word = tokens.pop(0).lower()
        return lambda text: truth_of(word, text)

    truth = alternatives() if tokens else lambda text: 1.0
    if tokens:
        raise malformed
    return truth
