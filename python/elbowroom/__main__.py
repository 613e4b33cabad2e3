"""The `elbowroom` command."""

import sys

from elbowroom import _native


def main() -> int:
    return _native.main(sys.argv[1:], sys.executable)


if __name__ == "__main__":
    sys.exit(main())
