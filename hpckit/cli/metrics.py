from pathlib import Path

import click

from hpckit.cli.options import cluster_option, json_option, run_argument


@click.command()
@run_argument(many=True)
@click.option(
    "-m", "--metric", "names", metavar="NAME", multiple=True, help="Only this one. May have *, and be repeated."
)
@click.option("--usage", is_flag=True, help="CPU, memory and GPU over time, instead.")
@click.option(
    "--plot", metavar="FILE", type=click.Path(path_type=Path, dir_okay=False), help="Write a .png, .svg or .pdf."
)
@click.option("--csv", "as_csv", is_flag=True, help="Print run,name,step,value.")
@cluster_option
@json_option
def metrics(
    typed: tuple[str, ...],
    names: tuple[str, ...],
    usage: bool,
    plot: Path | None,
    as_csv: bool,
    cluster: str | None,
    as_json: bool,
) -> None:
    """Show how runs are learning, and compare them.

    It reads what the program prints, and its TensorBoard files. Left out, RUN is this project's newest run.

    \b
    Examples:
      hpckit metrics
      hpckit metrics dit-1 dit-2 -m val_loss --plot loss.png
      hpckit metrics --usage
    """
    from hpckit.cli import curves, gathering
    from hpckit.cli.terminal import Terminal
    from hpckit.extras import need_package

    if as_csv and as_json:
        raise click.UsageError("Choose one of --csv and --json.")
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg"):
        raise click.BadParameter("end it with .png, .svg or .pdf.", param_hint="--plot")
    terminal = Terminal()
    if plot:
        need_package("matplotlib", "matplotlib", "--plot", terminal)
    printer = curves.JsonPrinter() if as_json else curves.CsvPrinter() if as_csv else None
    found: dict[str, gathering.Found] = {}

    def take(label: str, run: gathering.Found) -> None:
        if printer:
            printer.add(label, run)
        if plot or not printer:
            found[label] = run

    gathering.gather(typed, names, usage, bool(printer), cluster, take)
    if printer:
        printer.close()
    if plot:
        curves.write_plot(found, plot, usage)
    elif not printer:
        curves.print_for_people(found, usage, bool(names))
