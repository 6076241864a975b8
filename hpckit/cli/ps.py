import time

import click

from hpckit.cli.options import json_option


@click.command()
@click.option("-a", "--all", "everything", is_flag=True, help="Every run, however long ago it ended.")
@json_option
def ps(everything: bool, as_json: bool) -> None:
    """List unfinished runs, and the last ten to end.

    \b
    Examples:
      hpckit ps
      hpckit ps -a --json
    """
    from hpckit.api import tracking
    from hpckit.api.describing import describe, partition
    from hpckit.cli import output

    listed = tracking.list_runs(tracking.open_store(), everything, output.Terminal())
    if as_json:
        output.print_json([describe(run, status) for run, status in listed])
        return
    if not listed:
        click.echo("No runs yet. Start one with `hpckit submit`.", err=True)
        return
    rows = [
        (
            run.id,
            output.state(status),
            output.elapsed(status),
            partition(run, status) or "",
            run.job_id or "",
            f"{output.span(time.time() - run.record['created'])} ago",
            output.detail(status) or ("" if status.finished else status.nodes or ""),
        )
        for run, status in listed
    ]
    output.print_table([("RUN", "STATE", "TIME", "PARTITION", "JOB", "SUBMITTED", "DETAIL"), *rows])
    if not everything and sum(status.finished for _, status in listed) >= tracking.RECENTLY_ENDED:
        click.echo("For runs that ended earlier: hpckit ps -a", err=True)
