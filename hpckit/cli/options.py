"""Flags and arguments that several commands share, so that each means the same everywhere."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import click

from hpckit.util.caller import LOCAL_CALLER

if TYPE_CHECKING:
    from hpckit.core.submit.operations import QueueSettings
    from hpckit.spec.load import Overrides

F = TypeVar("F", bound=Callable[..., Any])

_KEY_FLAGS: tuple[str, ...] = ("name", "partition", "gpus", "cpus", "mem", "time", "nodes", "max_price", "max_cost")
_KEY_FLAGS += ("account", "qos", "constraint", "array")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
yes_option = click.option("-y", "--yes", is_flag=True, help="Answer yes to every question.")
cluster_option = click.option(
    "--cluster",
    metavar="NAME",
    envvar="HPCKIT_CLUSTER",
    help="Use this cluster from your config, or `local` for this machine.",
)
port_option = click.option(
    "--port",
    metavar="N",
    type=click.IntRange(0, 65535),
    default=0,
    help="Serve on this port. The default is any free port.",
)
skip_data_option = click.option("--skip-data", is_flag=True, help="Do not send the `inputs` to the cluster.")
assignment_option = click.option(
    "-s", "--set", "assignments", metavar="VAR=VALUE", multiple=True, help="Set a var. May be repeated."
)


class CommandAfterDashes(click.Command):
    """click drops `--`, and with it the difference between arguments and a command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        try:
            rest = super().parse_args(ctx, args[:cut])
        except click.NoSuchOption as error:
            if not any(word.endswith((".py", ".sh")) for word in args[:cut]):
                raise
            ctx.fail(f"No such option: {error.option_name}. A command and its own flags go after `--`.")
        ctx.params["command"] = tuple(args[cut + 1 :])
        return rest


def _decorated(command: F, *options: Callable[[F], F]) -> F:
    for option in reversed(options):
        command = option(command)
    return command


def resource_options(command: F) -> F:
    return _decorated(
        command,
        click.option(
            "-p",
            "--partition",
            metavar="NAME",
            help="Use this Slurm partition, server or cloud, or `local` for this machine.",
        ),
        click.option("--gpu", "--gpus", "gpus", metavar="[TYPE:]N", help="Ask for N GPUs per node."),
        click.option("--cpus", metavar="N", help="Ask for N CPUs per node."),
        click.option("--mem", metavar="SIZE", help="Ask for this much memory per node, such as 64G."),
        click.option("--time", metavar="LIMIT", help="Set the time limit, such as 90m, 6h or 2-00:00:00."),
        click.option("--nodes", metavar="N", help="Ask for N nodes."),
        click.option("--max-price", metavar="DOLLARS", help="On a cloud, pay at most this much per hour."),
        click.option("--max-cost", metavar="DOLLARS", help="On a cloud, pay at most this much for the whole run."),
    )


def override_options(command: F) -> F:
    """The flags that change an experiment. `overrides` collects them."""
    return _decorated(
        resource_options(command),
        click.option("-n", "--name", metavar="NAME", help="Name the run."),
        click.option("-A", "--account", metavar="NAME", help="Charge this Slurm account."),
        click.option("--qos", metavar="NAME", help="Use this Slurm QOS."),
        click.option("-C", "--constraint", metavar="FEATURES", help="Use only nodes with these features."),
        click.option("--array", metavar="TASKS", help="Run once for each SLURM_ARRAY_TASK_ID, as in 0-9 or 0-99%10."),
        click.option(
            "--sbatch",
            "sbatch_options",
            metavar="OPTION=VALUE",
            multiple=True,
            help="Pass an option to sbatch, as in exclude=gpu-007. May be repeated.",
        ),
        assignment_option,
        click.option(
            "--sweep",
            "sweeps",
            metavar="VAR=VALUES",
            multiple=True,
            help="Run one trial for each value, as in seed=0..9 or lr=1e-3,1e-4.",
        ),
        click.option("--parallel", metavar="N", type=click.IntRange(min=1), help="Run at most N trials at once."),
    )


def typed_keys(flags: Mapping[str, Any]) -> dict[str, str]:
    keys = {key: flags[key] for key in _KEY_FLAGS if flags.get(key) is not None}
    for option in flags.get("sbatch_options", ()):
        name, _, value = option.partition("=")
        keys[f"sbatch.{name.lstrip('-')}"] = value
    return keys


def overrides(flags: Mapping[str, Any]) -> "Overrides":
    from hpckit.spec.load import Overrides

    return Overrides(typed_keys(flags), flags.get("assignments", ()), flags.get("sweeps", ()), flags.get("parallel"))


def queue_options(command: F) -> F:
    """The flags of every command that queues a job. `queue_settings` collects them."""
    return _decorated(
        command,
        click.option("--hold", is_flag=True, help="Queue the job, but do not start it until `hpckit release`."),
        click.option(
            "--after",
            metavar="RUN",
            multiple=True,
            shell_complete=complete_run,
            help="Start once RUN has completed, with its outputs in place. RUN may be SWEEP.best.",
        ),
        click.option("--dry-run", is_flag=True, help="Check everything and print the script, but submit nothing."),
        click.option("--no-check", is_flag=True, help="Skip the checks, and accept inputs that have changed."),
        click.option("--profile", is_flag=True, help="Record where the time goes, for `hpckit profile`."),
        click.option(
            "--profiler",
            type=click.Choice(["cpu", "line", "memory"]),
            help="Profile with cProfile, line_profiler or memray.",
        ),
        click.option("--wait", is_flag=True, help="Wait for the run to end. Exit with 1 unless it completed."),
        click.option("-f", "--follow", is_flag=True, help="Wait as --wait does, and print the log as it grows."),
        yes_option,
        json_option,
    )


def queue_settings(flags: Mapping[str, Any]) -> "QueueSettings":
    from hpckit.backends.request import SubmitOptions
    from hpckit.core.submit.operations import QueueSettings

    options = SubmitOptions(
        hold=flags["hold"],
        after=flags["after"],
        from_steps=flags.get("from_steps", ()),
        dry_run=flags["dry_run"],
        check=not flags["no_check"],
        profiler=flags["profiler"] or ("cpu" if flags["profile"] else None),
        skip_data=flags.get("skip_data", False),
    )
    return QueueSettings(overrides(flags), options, flags["as_json"], will_wait=flags["wait"] or flags["follow"])


def seconds_in_age(text: str, flag: str) -> int:
    """Slurm reads a bare number as minutes, which nobody expects for an age."""
    from hpckit.spec.problems import BadValue
    from hpckit.spec.units import parse_duration

    try:
        if text.strip("0").isdecimal():
            raise BadValue(f"{text} needs a unit. Write it like {text}d.")
        return parse_duration(text)
    except BadValue as error:
        raise click.BadParameter(str(error), param_hint=flag) from None


def run_argument(many: bool = False, required: bool = False) -> Callable[[F], F]:
    metavar = ("RUN" if required else "[RUN]") + ("..." if many else "")
    return click.argument(
        "typed", metavar=metavar, nargs=-1 if many else 1, required=required, shell_complete=complete_run
    )


def complete_run(ctx: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    """Names and ids, from the folders alone: a Tab never calls Slurm."""
    from hpckit.core.status import open_store
    from hpckit.errors import HpckitError

    try:
        ids = open_store(LOCAL_CALLER).ids()
    except (HpckitError, OSError):
        return []
    names = {run_id.rpartition("-")[0] for run_id in ids}
    return sorted(word for word in (*names, *ids) if word.startswith(start))
