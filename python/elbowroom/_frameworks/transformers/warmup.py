"""`from_pretrained` warms up the allocator with one allocation of up to the card's total less 1.2 GiB."""

import sys
from traceback import walk_stack

_SMALLEST_CARD_BYTES = 2**31


def total_to_report(budget: int) -> int:
    """The card's total for `mem_get_info`. The warm-up gets at least 2 GiB, since it does not expect a smaller card."""
    if budget >= _SMALLEST_CARD_BYTES:
        return budget
    is_warming_up = any(frame.f_code.co_name == "caching_allocator_warmup" for frame, _ in walk_stack(sys._getframe()))
    return _SMALLEST_CARD_BYTES if is_warming_up else budget
