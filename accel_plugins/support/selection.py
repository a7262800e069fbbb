"""``-k`` expressions: words joined by ``and``, ``or``, ``not`` and brackets."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Collection

from accel_plugins.api.errors import SetupError

_TERM = re.compile(r"[^\s()]+")


def select(expression: str, ids: Collection[str], *, partial_words: bool = True) -> set[str]:
    """Return the ids that match. An empty expression matches them all.

    A term is a whole id, or a whole word of one, so ``int8`` leaves out ``uint8``. With ``partial_words``, a
    term that is neither matches any part of an id.
    """
    if not expression.strip():
        return set(ids)

    def matches(node: ast.expr) -> set[str]:
        match node:
            case ast.BoolOp(ast.And(), operands):
                return set.intersection(*map(matches, operands))
            case ast.BoolOp(ast.Or(), operands):
                return set.union(*map(matches, operands))
            case ast.UnaryOp(ast.Not(), operand):
                return set(ids) - matches(operand)
            case ast.Constant(str(term)):
                whole = {case_id for case_id in ids if term in _words(case_id)}
                if whole or not partial_words:
                    return whole
                return {case_id for case_id in ids if term in case_id.lower()}
        raise _malformed(expression)

    return matches(_parse(expression))


def require_some(expression: str, ids: Collection[str]) -> list[str]:
    """Return the ids that match, in their order. Selecting nothing is an error, never a success."""
    if not (selected := select(expression, ids)):
        raise SetupError(f"{expression!r} matches none of this level's {len(ids)} cases. --list shows them.")
    return [case_id for case_id in ids if case_id in selected]


def _parse(expression: str) -> ast.expr:
    def quote(match: re.Match[str]) -> str:
        # The brackets stop Python from joining two terms that have no operator between them.
        return match[0] if match[0] in ("and", "or", "not") else f"({match[0].lower()!r})"

    try:
        return ast.parse(f"({_TERM.sub(quote, expression)})", mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):
        raise _malformed(expression) from None


def _malformed(expression: str) -> SetupError:
    return SetupError(
        f"{expression!r} is not a -k expression. Write, say, 'all_reduce and not (int8 or avg)'."
    )


@functools.cache
def _words(case_id: str) -> frozenset[str]:
    return frozenset([case_id.lower(), *re.split(r"[\[\]-]", case_id.lower())])
