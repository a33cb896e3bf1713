"""The `onceward` command."""

import signal
import sys

from ._native import command_line


def main() -> None:
    # Python's own handler would wait for the command to return.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # With `-m`, a folder called `onceward` in the working directory would be imported in place of this package.
    again = "import sys; sys.path[:] = filter(None, sys.path); from onceward.__main__ import main; main()"
    sys.exit(command_line(sys.argv, [sys.executable, "-c", again]))


if __name__ == "__main__":
    main()
