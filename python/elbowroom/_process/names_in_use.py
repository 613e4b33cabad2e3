"""Reads the bytecode of running functions, to learn which names they use at every step.

This shows that an object such as a teacher model is in use, even at a time when it is not running.
"""

import dis
import functools
import inspect
import sys
from traceback import walk_stack
from types import CodeType


@functools.lru_cache(maxsize=64)
def names_in_use(code: CodeType, offset: int) -> list[str]:
    """The names that the loop around `offset` reads, and those that a function reads but does not assign."""
    instructions = list(dis.get_instructions(code))
    in_loop = _names("LOAD", _loop_around(instructions, offset))
    is_function = code.co_flags & inspect.CO_OPTIMIZED
    return list(in_loop | (_names("LOAD", instructions) - _names("STORE", instructions) if is_function else set()))


def attributes_read_by_loop() -> set[str]:
    """The attribute names that this thread's innermost loop reads, itself or in the functions now running inside it."""
    found: set[str] = set()
    for frame, _ in walk_stack(sys._getframe()):
        if not str(frame.f_globals.get("__name__")).startswith(("elbowroom.", "torch.")):
            names, is_loop = _attributes_read(frame.f_code, frame.f_lasti)
            found |= names
            if is_loop:
                return found
    return set()


@functools.lru_cache(maxsize=64)
def _attributes_read(code: CodeType, offset: int) -> tuple[set[str], bool]:
    """Those in the loop around `offset`, or else in all of the code, and whether there is such a loop."""
    instructions = list(dis.get_instructions(code))
    loop = _loop_around(instructions, offset)
    return _names("LOAD_ATTR", loop or instructions), bool(loop)


def _loop_around(instructions: list[dis.Instruction], offset: int) -> list[dis.Instruction]:
    jumps = [jump for jump in instructions if jump.opcode in (*dis.hasjrel, *dis.hasjabs)]
    loops = [range(jump.argval, jump.offset) for jump in jumps if jump.argval <= offset <= jump.offset]
    return [step for step in instructions if any(step.offset in loop for loop in loops)]


def _names(action: str, instructions: list[dis.Instruction]) -> set[str]:
    values = [step.argval for step in instructions if action in step.opname and "CONST" not in step.opname]
    flat = (name for value in values for name in (value if isinstance(value, tuple) else [value]))
    return {name for name in flat if isinstance(name, str)}
