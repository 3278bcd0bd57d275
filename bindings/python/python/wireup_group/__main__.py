"""The `wireup` command."""

import signal
import sys

from . import _native


def main() -> None:
    # The command never returns to the interpreter, and the ranks that it starts inherit what is ignored.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    sys.exit(_native.command(["wireup", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
