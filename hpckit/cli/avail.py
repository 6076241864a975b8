from typing import Any

import click

from hpckit.cli import places
from hpckit.cli.options import json_option, resource_options, typed_keys


@click.command()
@click.option("--by-node", is_flag=True, help="A row for each node.")
@resource_options
@json_option
@places.on_default_host
def avail(by_node: bool, as_json: bool, **flags: Any) -> None:
    """Show which GPUs are free, or where a request would start soonest.

    A GPU is free only on a node that takes jobs and has a CPU to spare.

    \b
    Examples:
      hpckit avail
      hpckit avail --by-node -p a800
      hpckit avail --gpu 2 --time 6h
    """
    from hpckit.api.surveying import Survey
    from hpckit.cli import output, tables

    request = typed_keys(flags)
    survey = Survey(request.pop("partition", None))
    if request and by_node:
        raise click.UsageError("A request is answered for each partition. Leave out --by-node.")
    rows = (
        survey.for_request(request, output.Terminal())
        if request
        else survey.by_node()
        if by_node
        else survey.by_partition()
    )
    if as_json:
        output.print_json(rows)
    else:
        output.print_table((tables.starts if request else tables.nodes if by_node else tables.partitions)(rows))
    if request and all(row["problem"] for row in rows):
        click.echo("No partition can start this request.", err=True)
        click.get_current_context().exit(1)
