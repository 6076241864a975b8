"""The `hpckit` command."""

import gc


def main() -> None:
    # Imports are most of a command's life and make no garbage, so collect rarely, and not at all on the way out.
    gc.set_threshold(100_000)
    from hpckit.cli.main import run

    try:
        run()
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
