import shlex
from pathlib import Path

import click

from hpckit.cli.options import json_option


@click.command()
@click.argument("folder", default=".", type=click.Path(path_type=Path, file_okay=False))
@click.option("--storage", metavar="DIR", help="Keep runs and frozen code in DIR from now on.")
@click.option("-y", "--yes", is_flag=True, expose_value=False, help="Ask nothing.")
@json_option
def init(folder: Path, storage: str | None, as_json: bool) -> None:
    """Write an exp.yaml to start from.

    One that exists is left as it is. On a cluster, storage must be a folder that the compute nodes can see.

    \b
    Examples:
      hpckit init
      hpckit init --storage /scratch/$USER/hpckit
    """
    from hpckit.api import starting, tracking
    from hpckit.cli.output import print_json
    from hpckit.spec.config import user_file

    if storage:
        starting.set_storage(storage)
    root, file = tracking.open_store().root, folder / "exp.yaml"
    created = starting.write_starter(file)
    if as_json:
        print_json({"file": str(file.absolute()), "created": created, "storage": str(root), "config": str(user_file())})
        return
    click.echo(f"Wrote {file}." if created else f"{file} exists already, and was left as it is.")
    click.echo(f"Runs are kept in {root}" + ("" if storage else ". Change that with --storage DIR."))
    click.echo(f"Next: check its `run` line, then: hpckit submit {shlex.quote(str(file))}")
