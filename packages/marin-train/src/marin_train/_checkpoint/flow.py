"""A function's instructions in the order in which they run.

From Python 3.12 on, the compiler arranges the jumps by where the source's lines break, so their own order will not do.
"""

import dis
import re
from types import CodeType
from typing import NamedTuple

_DOES_NOTHING = re.compile("NOP|NOT_TAKEN|EXTENDED_ARG|JUMP_FORWARD|JUMP_BACKWARD.*")
_ENDS = re.compile("RETURN_VALUE|RETURN_CONST|RERAISE|RAISE_VARARGS")
_BRANCH = re.compile("POP_JUMP.*_IF_(.*)")
_PAIR = re.compile("((?:LOAD|STORE)_FAST(?:_BORROW)?)_((?:LOAD|STORE)_FAST(?:_BORROW)?)")
_OPPOSITES = {"TRUE": "FALSE", "NOT_NONE": "NONE"}


class Step(NamedTuple):
    instruction: dis.Instruction
    name: str
    """A branch and its opposite have the same one."""
    followers: list[int]
    """The places of the steps that may come next."""


def steps_of(code: CodeType) -> list[Step]:
    listed = [part for instruction in dis.get_instructions(code) for part in _parts(instruction)]
    index_at = {instruction.offset: index for index, instruction in reversed(list(enumerate(listed)))}

    def landing(index: int) -> int:
        passed = set()
        while _DOES_NOTHING.fullmatch(listed[index].opname) and index not in passed:
            passed.add(index)
            index = index_at[listed[index].argval] if listed[index].opcode in dis.hasjrel else index + 1
        return index

    def described(index: int) -> tuple[str, list[int]]:
        instruction, name = listed[index], listed[index].opname
        if _ENDS.fullmatch(name) or _DOES_NOTHING.fullmatch(name):
            return name, []
        followers = [landing(index + 1)]
        if instruction.opcode in dis.hasjrel:
            followers.append(landing(index_at[instruction.argval]))
        if not (branch := _BRANCH.fullmatch(name)):
            return name, followers
        condition = branch[1]
        return (_OPPOSITES[condition], followers[::-1]) if condition in _OPPOSITES else (condition, followers)

    places: dict[int, int] = {}
    # No jump leads to an exception's handler, so every instruction is a start too.
    pending = [landing(index) for index in reversed(range(len(listed)))]
    while pending:
        if (index := pending.pop()) not in places:
            places[index] = len(places)
            pending += reversed(described(index)[1])
    steps = []
    for index in places:
        name, followers = described(index)
        steps.append(Step(listed[index], name, [places[follower] for follower in followers]))
    return steps


def _parts(instruction: dis.Instruction) -> list[dis.Instruction]:
    """Python 3.13 joins two uses of local variables, if they stand on one line."""
    if not (pair := _PAIR.fullmatch(instruction.opname)):
        return [instruction]
    halves = zip(pair.groups(), instruction.argval, strict=True)
    return [instruction._replace(opname=name, argval=variable) for name, variable in halves]
