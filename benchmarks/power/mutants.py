"""Changes the C stand-in library in one place at a time, by rules that know nothing of the suite."""

from __future__ import annotations

import random
import re
from collections.abc import Iterator
from dataclasses import dataclass

#: What moves or computes data, from each of these lines to the next of its pair.
_REGIONS = (
    ("static const size_t WIDTH", "typedef struct"),
    ("#define FOR_EACH_RANK", "/* Puts a communicator last"),
    ("static float from_bfloat16", "static void join"),
    ("static int launch", "static struct sockaddr_un"),
    ("int API(GroupStart)", "\0"),
)
#: Checks of arguments, and the handling of a failed allocation, which no right program meets.
_LEFT_OUT = re.compile(r"\s*(/\*|REQUIRE|if \(!(parts|queue.job.messages)\))")
_SWAPS = {
    " < ": (" <= ", " > "),
    " > ": (" >= ", " < "),
    " >= ": (" > ",),
    " == ": (" != ",),
    " != ": (" == ",),
    " + ": (" - ",),
    " - ": (" + ",),
    " * ": (" + ",),
    " += ": (" -= ", " = "),
    " -= ": (" += ",),
    " && ": (" || ",),
    " || ": (" && ",),
    " << ": (" >> ",),
    " >> ": (" << ",),
    " & ": (" | ",),
}
_NUMBER = re.compile(r"(?<![\w.])(0x[0-9a-f]+|\d+)\b")
_OFFSET = re.compile(r"\b(count|bytes|stride|peer|root|moved|rank|ranks|i|size)\b(?! =[^=]|\+\+)")
_DECLARED = re.compile(r"(int|size_t|ssize_t) \*?$|\($")
_STATEMENT = re.compile(r"(?<=  )(?!return|for|while|case|default|switch|else)[\w(*][^;{}]*;(?= *\\?$)")


@dataclass(frozen=True)
class Mutant:
    line: int
    before: str
    after: str

    def applied_to(self, source: str) -> str:
        lines = source.split("\n")
        lines[self.line] = self.after
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.after.strip(" \\") if self.after.strip(" ;\\") else f"without {self.before.strip(' ')}"


def in_random_order(source: str, seed: int) -> list[Mutant]:
    """Some of these don't compile."""
    mutants = [Mutant(number, line, each) for number, line in _lines(source) for each in _changes(line)]
    random.Random(seed).shuffle(mutants)
    return mutants


def _lines(source: str) -> Iterator[tuple[int, str]]:
    end = None
    for number, line in enumerate(source.split("\n")):
        if end and line.startswith(end):
            end = None
        end = end or next((last for first, last in _REGIONS if line.startswith(first)), None)
        is_heading = re.match(r"(static|int) .*\) {$", line)
        if end and not (_LEFT_OUT.match(line) or is_heading):
            yield number, line


def _changes(line: str) -> Iterator[str]:
    code = line.partition("/*")[0]

    def put(match: re.Match[str], text: str) -> str:
        return line[: match.start()] + text + line[match.end() :]

    for old, others in _SWAPS.items():
        yield from (put(match, new) for match in re.finditer(re.escape(old), code) for new in others)
    for match in _NUMBER.finditer(code):
        yield from (put(match, f"({match[0]} {sign} 1)") for sign in "+-")
    for match in _OFFSET.finditer(code):
        if code[: match.start()].endswith("->"):
            yield from (put(match, f"{match[0]} {sign} 1") for sign in "+-")
        elif not _DECLARED.search(code[: match.start()]):
            yield from (put(match, f"({match[0]} {sign} 1)") for sign in "+-")
    yield from (put(match, ";") for match in _STATEMENT.finditer(code))
