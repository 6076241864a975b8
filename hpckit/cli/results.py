from pathlib import Path
from typing import Any

import click

from hpckit.cli.options import cluster_option, json_option, run_argument


@click.group()
def results() -> None:
    """Bring a run's outputs, log and script to this machine.

    \b
    Examples:
      hpckit results pull dit-1
    """


@results.command()
@run_argument()
@click.option("-o", "--out", metavar="DIR", type=click.Path(path_type=Path, file_okay=False), help="Not results/RUN.")
@cluster_option
@json_option
def pull(typed: str | None, out: Path | None, cluster: str | None, as_json: bool) -> None:
    """Copy a run's results into results/RUN.

    Run it again to fetch what is new, or to go on after a break. A file that you changed is never replaced.
    """
    from hpckit.cli import output, pulling
    from hpckit.spec.units import describe_bytes, plural
    from hpckit.staging.gaps import some

    terminal = output.Terminal()
    source = pulling.from_its_host(typed, cluster, terminal)
    folder, pulled = pulling.pull(source, out, terminal)
    if pulled.kept:
        terminal.warn(f"Changed here, so not replaced: {some(pulled.kept)}. To get the run's, move yours away.")
    terminal.clear()
    facts: dict[str, Any] = {"id": source.label, "folder": str(folder.absolute()), "from": source.place}
    if as_json:
        output.print_json(facts | pulled._asdict())
    else:
        fetched = f"{pulled.fetched:,} fetched ({describe_bytes(pulled.size)})" if pulled.fetched else "none new"
        click.echo(f"{source.label}  {plural(pulled.files, 'file')}, {fetched}, in {folder}")
