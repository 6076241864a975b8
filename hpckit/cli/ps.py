import sys
import time

import click

from hpckit.cli.options import json_option


@click.command()
@click.option("-a", "--all", "everything", is_flag=True, help="Every run, however long ago it ended.")
@click.option("-w", "--watch", is_flag=True, help="Keep the list up to date, until Ctrl-C.")
@json_option
def ps(everything: bool, watch: bool, as_json: bool) -> None:
    """List unfinished runs, and the last ten to end.

    \b
    Examples:
      hpckit ps
      hpckit ps --watch
      hpckit ps -a --json
    """
    from hpckit.api import tracking
    from hpckit.api.describing import describe
    from hpckit.cli import output, tables

    store, terminal = tracking.open_store(), output.Terminal()
    if watch and as_json:
        raise click.UsageError("--json prints once, so it cannot watch.")
    if watch:
        _watch(everything)
        return
    listed = tracking.list_runs(store, everything, terminal)
    if as_json:
        output.print_json([describe(run, status) for run, status in listed])
    elif not listed:
        click.echo("No runs yet. Start one with `hpckit submit`.", err=True)
    else:
        output.print_table(tables.runs(listed))
        if not everything and sum(status.finished for _, status in listed) >= tracking.RECENTLY_ENDED:
            click.echo("For runs that ended earlier: hpckit ps -a", err=True)


def _watch(everything: bool) -> None:
    """On a terminal the table is redrawn in place. Elsewhere it is printed whenever a state changes."""
    import shutil

    from hpckit.api import tracking
    from hpckit.cli import output, tables

    printed, warnings = None, output.Warnings()
    for listed in tracking.watch_list(tracking.open_store(), everything, warnings):
        header, *rows = output.table_lines(tables.runs(listed))
        if sys.stdout.isatty():
            footer = ["", *warnings.lines[-3:], f"{time.strftime('%H:%M:%S')}  Ctrl-C ends this."]
            room = max(1, shutil.get_terminal_size().lines - len(footer) - 2)
            # Home, each line cleared to its end, and the rest of the screen cleared: no flicker. Long lines are cut.
            click.echo("\x1b[H\x1b[?7l" + "\x1b[K\n".join([header, *rows[-room:], *footer]) + "\x1b[J\x1b[?7h")
        elif printed != (states := ([(run.id, status) for run, status in listed], list(warnings.lines))):
            printed = states
            click.echo("\n".join([header, *rows, *warnings.lines, ""]))
