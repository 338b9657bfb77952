"""Rewrites a loop so that it takes several rounds together, statement by statement.

A compiler that unrolls a loop keeps the rounds apart at every branch, such as the one inside a sine. A thread then
waits for each round's look-ups in turn. The order of a sum's terms stays the same.
"""

import re

ROUNDS = 4


def can_interleave(body: list[str]) -> bool:
    """Only straight code can."""
    return not any("{" in line for line in body)


def interleaved(variable: str, count: int, body: list[str]) -> list[str]:
    """The whole loop. A round may depend on an earlier one only within one statement."""
    whole, rest = count - count % ROUNDS, count % ROUNDS
    head = ["#pragma unroll 1", f"for (int {variable} = 0; {variable} < {whole}; {variable} += {ROUNDS}) {{"]
    lines = [*head, *_together(variable, variable, ROUNDS, body), "}"] if whole else []
    return lines + ["{", *_together(variable, str(whole), rest, body), "}"] * (rest > 0)


def _together(variable: str, first: str, rounds: int, body: list[str]) -> list[str]:
    declared = [found[1] for line in body if (found := re.match(r"const \w+ (\w+) =", line))]
    own = re.compile(rf"\b({'|'.join([variable, *declared])})\b")
    starts = [f"const int {variable}_{k} = {first} + {k};" for k in range(rounds)]
    return [f"  {line}" for line in starts + [own.sub(rf"\1_{k}", line) for line in body for k in range(rounds)]]
