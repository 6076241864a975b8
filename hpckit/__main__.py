"""The `hpckit` command."""

import atexit
import gc
import os
import sys


def main() -> None:
    if sys.getfilesystemencoding() != "utf-8" and "utf8" not in sys._xoptions:
        # In an ASCII or Latin-1 locale, Python would spell a name differently in a path than in a script.
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    gc.set_threshold(100_000)  # imports are most of a command's life, and make no garbage
    codes: list[object] = []
    atexit.register(_leave, codes)  # it runs after those that libraries add
    from hpckit.cli.main import run

    try:
        run()
    except SystemExit as end:
        codes.append(end.code)
        raise


def _leave(codes: list[object]) -> None:
    """Python would go on to take every module apart, which is a twentieth of a short command."""
    if codes and isinstance(codes[0], int):
        code = codes[0]
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except (OSError, ValueError):
                code = code or int(stream is sys.stdout)  # a result was lost
        os._exit(code)


if __name__ == "__main__":
    main()
