"""Which names a running function uses at every step. A teacher or a generator is in use though it is not running."""

import dis
import functools
import inspect
from types import CodeType


@functools.lru_cache(maxsize=64)
def names_in_use(code: CodeType, offset: int) -> list[str]:
    """Those that the loop around `offset` reads, and those that a function reads but did not make."""
    instructions = list(dis.get_instructions(code))
    jumps = [jump for jump in instructions if jump.opcode in (*dis.hasjrel, *dis.hasjabs)]
    loops = [range(jump.argval, jump.offset) for jump in jumps if jump.argval <= offset <= jump.offset]

    def names(action: str, among: list[dis.Instruction]) -> set[str]:
        values = [step.argval for step in among if action in step.opname and "CONST" not in step.opname]
        return {
            name
            for value in values
            for name in (value if isinstance(value, tuple) else [value])
            if isinstance(name, str)
        }

    in_loop = names("LOAD", [step for step in instructions if any(step.offset in loop for loop in loops)])
    is_function = code.co_flags & inspect.CO_OPTIMIZED
    return list(in_loop | (names("LOAD", instructions) - names("STORE", instructions) if is_function else set()))
