"""The `stagectl` command of a wheel, which becomes the program that lies in the package.

This module is outside the package, so that each command need not wait for NumPy's import.
"""

import os
import signal
import sys

TERMINFO_DIRS = ["/etc/terminfo", "/lib/terminfo", "/usr/share/terminfo"]


def pass_terminfo() -> None:
    """Hands the terminal's description to ncurses.

    The one in the portable wheel would look for xterm in 78/, where distributions have it in x/.
    """
    name = os.environ.get("TERM", "")
    chosen = [os.environ.get("TERMINFO", ""), os.path.expanduser("~/.terminfo")]
    chosen += os.environ.get("TERMINFO_DIRS", "").split(":")
    for folder in filter(None, chosen + TERMINFO_DIRS):
        path = os.path.join(folder, name[:1], name)
        if os.path.isfile(path) and os.access(path, os.R_OK):
            with open(path, "rb") as file:
                os.environ["TERMINFO"] = f"hex:{file.read().hex()}"
            return


def main() -> None:
    program = os.path.join(os.path.dirname(__file__), "libstage", "stagectl")
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    if "top" in sys.argv:
        pass_terminfo()
    os.execv(program, ["stagectl", *sys.argv[1:]])
