"""The `elbowroom` command."""

import signal
import sys

from elbowroom import _native


def main() -> int:
    # Python's handlers cannot interrupt Rust, and what Python ignores would stay ignored in the user's program.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    return _native.main(sys.argv[1:], sys.executable)


if __name__ == "__main__":
    sys.exit(main())
