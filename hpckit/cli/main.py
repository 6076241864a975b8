"""The command group, and the one place where an error becomes a message."""

import importlib
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

import click

from hpckit import __version__
from hpckit.errors import INTERRUPTED, HpckitError, explain_os_error

# The summaries stand here, so that --help imports no command. Each is in the module of its name.
_SECTIONS = {
    "Start": {
        "init": "Write an exp.yaml to start from.",
        "cluster": "Add the clusters and servers that you reach over SSH.",
        "doctor": "Check the setup, and say how to fix each problem.",
        "avail": "Show which GPUs are free.",
    },
    "Submit": {
        "submit": "Freeze the code and queue a job.",
        "check": "Say whether a job could start, without submitting it.",
        "render": "Write an sbatch script that runs without hpckit.",
        "rerun": "Repeat a run, with the code that was frozen for it.",
    },
    "Follow": {
        "ps": "List the unfinished runs, and the last ten that ended.",
        "show": "Show a run's state, settings and outputs.",
        "logs": "Print a run's log.",
        "wait": "Wait for runs to end.",
        "why": "Explain why a job is waiting or has failed.",
        "release": "Release runs that were submitted with --hold.",
        "cancel": "End runs that are waiting or running.",
    },
    "Debug": {"debug": "Open a shell on a compute node.", "attach": "Open a shell inside a running job."},
    "Results": {
        "metrics": "Show how runs are learning, and compare them.",
        "diff": "Show what differs between two runs.",
        "profile": "Show where a run spent its time.",
        "board": "Start TensorBoard for runs.",
        "results": "List, fetch and upload results.",
    },
    "Storage": {
        "sync": "Update a cluster's copy of the project.",
        "prepare": "Build the environment and fetch models and data, without submitting.",
        "env": "Lock, build and open environments.",
        "hf": "Fetch, list and convert models and data sets.",
        "rm": "Remove runs that have ended.",
        "gc": "Show and delete old code, data, environments and models.",
    },
    "More": {
        "cloud": "See what rented GPUs cost, and end stray machines.",
        "schema": "Print the JSON Schema of an experiment file, for editors.",
        "completion": "Print the script for Tab completion in your shell.",
    },
}
COMMANDS = tuple(name for section in _SECTIONS.values() for name in section)


def _enable_verbose(ctx: click.Context, parameter: click.Parameter, is_given: bool) -> None:
    if is_given and not ctx.resilient_parsing:
        from hpckit.cli.terminal import tell
        from hpckit.util import verbose

        erase_status = "\r\x1b[K" if sys.stderr.isatty() else ""
        verbose.enable(lambda line: tell(erase_status + line))


_verbose_option = click.option(
    "--verbose",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_enable_verbose,
    help="Show each Slurm, SSH, conda and HTTP call.",
)


def _add_verbose_option(command: click.Command) -> None:
    if not any(parameter.name == "verbose" for parameter in command.params):
        _verbose_option(command)
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            _add_verbose_option(subcommand)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for title, summaries in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), summary) for name, summary in summaries.items()])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f"hpckit.cli.{cmd_name}"), cmd_name)
        _add_verbose_option(command)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            from hpckit.spec.problems import did_you_mean

            guess = {"status": "ps", "run": "submit", "kill": "cancel"}.get(args[0]) or did_you_mean(args[0], COMMANDS)
            ctx.fail(f"No such command {args[0]!r}." + (f" Did you mean {guess}?" if guess else ""))
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _errors_as_messages():
            return super().invoke(ctx)


@contextmanager
def _errors_as_messages() -> Iterator[None]:
    try:
        yield
    except HpckitError as error:
        if str(error):
            click.echo(str(error), err=True)
        raise click.exceptions.Exit(error.exit_code) from None
    except BrokenPipeError:
        raise  # click ends quietly
    except OSError as error:
        click.echo(explain_os_error(error), err=True)
        raise click.exceptions.Exit(1) from None
    except KeyboardInterrupt as interrupt:
        if str(interrupt):  # an operation has said what it leaves behind
            click.echo(str(interrupt), err=True)
        raise click.exceptions.Exit(INTERRUPTED) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="hpckit")
@_verbose_option
def hpckit() -> None:
    """Run experiments on a Slurm cluster, or on a machine without Slurm.

    \b
    Examples:
      hpckit init                    write exp.yaml
      hpckit submit exp.yaml         save a copy of the code and queue a job
      hpckit logs -f                 print the job's log as it grows
      hpckit why                     see why the job is waiting or has failed
      hpckit ps                      list your recent runs
      hpckit debug --gpu 1           open a shell on a GPU node
      hpckit cluster add lab HOST    use these commands from your laptop
    """


def run() -> None:
    sys.stdout, sys.stderr = _prepared(sys.stdout), _prepared(sys.stderr)
    try:
        hpckit(prog_name="hpckit")
    except OSError as error:  # of --help, or of the message for another error
        with suppress(OSError):
            click.echo(explain_os_error(error), err=True)
        sys.exit(1)


def _prepared(stream: TextIO | None) -> TextIO:
    if stream is None:  # it was closed, as by `>&-`
        return open(os.devnull, "w", errors="backslashreplace")
    if stream.isatty():
        from hpckit.cli.screen import screened

        return screened(stream)
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")  # a file's name need not be valid text
    return stream
