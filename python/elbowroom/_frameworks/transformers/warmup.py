"""`from_pretrained` warms up the allocator with one allocation of up to the card's total less 1.2 GiB."""

import sys
from traceback import walk_stack

# The smallest total for which that size is safely positive.
SMALLEST_CARD_BYTES = 2**31


def is_warming_up() -> bool:
    return any(frame.f_code.co_name == "caching_allocator_warmup" for frame, _ in walk_stack(sys._getframe()))
