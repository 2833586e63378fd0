"""Finds Python in an expression that C++ would take for something else."""

import re
from collections.abc import Iterator
from itertools import pairwise

_TOKEN = re.compile(
    r"(?:\d|\.\d)(?:[eEpP][+-]|[\w.])*|[\w:]*\w|[<>=!]=|&&|\|\||\*\*|\S",
)
_COMPARISONS = {"<", ">", "<=", ">=", "==", "!="}
_SEPARATORS = {"&&", "||", "?", ":", ",", "and", "or"}


def find(expression: str) -> Iterator[str]:
    code = re.sub(r"/\*.*?\*/", " ", expression, flags=re.DOTALL)
    if "//" in code:
        yield "`//` starts a comment in C++; for Python's floor division write floor(x / y)"
    # Casts such as static_cast<float>(1) hold no comparison.
    code = re.sub(r"//.*|(?<=_cast)\s*<[\w\s:]+>", " ", code)
    # From the innermost brackets out, each group is judged and then stands as one token.
    groups: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == "(":
            groups.append([])
        elif token == ")" and len(groups) > 1:
            group = groups.pop()
            is_call = bool(groups[-1]) and groups[-1][-1].replace(":", "").isidentifier()
            yield from _judge(group, is_call)
            is_integer = not is_call and all(x.isdigit() or x in "+-*" for x in group)
            groups[-1].append("1" if is_integer else "x")
        else:
            groups[-1].append(token)
    yield from _judge(groups[0], is_call=False)


def _judge(tokens: list[str], is_call: bool) -> Iterator[str]:
    if "," in tokens and not is_call:
        yield "`a, b` is just b in C++, not a tuple; an expression has one result"
    order = [token for token in tokens if token in _COMPARISONS | _SEPARATORS]
    if any({first, second} <= _COMPARISONS for first, second in pairwise(order)):
        yield "a chained comparison such as `0 < x < 1` is `(0 < x) < 1` in C++; join them with &&"
    # A product of only integers so far, such as the 1/3 of `1/3 * x` but not of `x * 1/3`.
    text = " ".join(re.sub(r"^\w*[^\W\d]\w*$|.*\..*", "x", token) for token in tokens)
    for term in re.split(r"(?<![*/]) (?:[-+?:,]|[<>=!]=?|&&|\|\|) ", f" {text}"):
        found = re.match(r"[ +-]*((?:\d+ \* )*\d+) / [ +-]*(\d+)", term)
        if found and not (
            found[1].isdigit() and int(found[2]) and int(found[1]) % int(found[2]) == 0
        ):
            yield "dividing two integers truncates in C++, so that 1/3 is 0; write 1.0/3"
