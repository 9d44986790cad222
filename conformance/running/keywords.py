"""The `-k` expression: parts of ids, joined as in pytest by and, or, not and parentheses."""

import re
from collections.abc import Callable

from ..errors import UsageError

Matcher = Callable[[str], bool]
MAX_WORDS = 10_000
MAX_NESTING = 50


def parse_keywords(expression: str) -> Matcher:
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

    def chain(word: str, operand: Callable[[], Matcher], combine: Callable) -> Matcher:
        parts = [operand()]
        while take(word):
            parts.append(operand())
        return lambda text: combine(part(text) for part in parts)

    def alternatives() -> Matcher:
        return chain("or", lambda: chain("and", term, all), any)

    def term() -> Matcher:
        if take("not"):
            inner = term()
            return lambda text: not inner(text)
        if take("("):
            inner = alternatives()
            if not take(")"):
                raise malformed
            return inner
        if not tokens or tokens[0] in ("and", "or", ")"):
            raise malformed
        word = tokens.pop(0).lower()
        return lambda text: word in text.lower()

    matcher = alternatives() if tokens else lambda text: True
    if tokens:
        raise malformed
    return matcher
