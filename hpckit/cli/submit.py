from pathlib import Path
from typing import Any

import click

from hpckit.cli.options import launch_options, override_options, overrides

_COMMAND = "hpckit.command"


class _KeepsCommandApart(click.Command):
    """click drops `--`, and with it the difference between files and a command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        ctx.meta[_COMMAND] = args[cut + 1 :]
        try:
            return super().parse_args(ctx, args[:cut])
        except click.NoSuchOption as error:
            if not any(word.endswith((".py", ".sh")) for word in args[:cut]):
                raise
            ctx.fail(f"No such option: {error.option_name}. A command and its own flags go after `--`.")


@click.command(cls=_KeepsCommandApart)
@click.argument("files", metavar="[FILE]... [-- CMD...]", nargs=-1, type=click.Path(path_type=Path, readable=False))
@override_options
@launch_options
@click.pass_context
def submit(ctx: click.Context, /, files: tuple[Path, ...], **flags: Any) -> None:
    """Freeze the code and queue a job.

    Takes experiment files (exp.yaml if none is named), sbatch scripts, or a command after `--`. Every file is
    checked before any is submitted.

    \b
    Examples:
      hpckit submit exp.yaml
      hpckit submit exp.yaml -n low-lr -s lr=1e-4 --gpu 2 --time 6h
      hpckit submit eval.yaml --after train
      hpckit submit job.sbatch -- its arguments
      hpckit submit --gpu 1 --follow -- python train.py --epochs 3
    """
    from hpckit.api.planning import plan_submit
    from hpckit.cli.queueing import queue

    command = ctx.meta[_COMMAND]
    files = files or (() if command else (Path("exp.yaml"),))
    queue(lambda options, progress: plan_submit(files, command, overrides(flags), options, progress), flags)
