"""The `hpckit` command."""

import gc
import os
import sys


def main() -> None:
    if sys.getfilesystemencoding() != "utf-8" and "utf8" not in sys._xoptions:
        # In an ASCII or Latin-1 locale, Python would spell a name differently in a path than in a script.
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    # Imports are most of a command's life and make no garbage, so collect rarely, and not at all on the way out.
    gc.set_threshold(100_000)
    from hpckit.cli.main import run

    try:
        run()
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
