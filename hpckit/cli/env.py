from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from hpckit.cli.options import F, cluster_option, json_option, overrides, yes_option

if TYPE_CHECKING:
    from hpckit.core.env import EnvRequest
    from hpckit.environments.cache import BuiltEnv
    from hpckit.remote.host import Host, Reply
    from hpckit.util.progress import Progress


def _env_options(command: F) -> F:
    gpus = click.option("--gpu", "--gpus", "gpus", metavar="N", help="Lock for CUDA, as for a job with GPUs.")
    return click.argument("typed", metavar="[FILE]", default="exp.yaml")(gpus(yes_option(command)))


@click.group()
def env() -> None:
    """Lock, build and open environments.

    FILE is an experiment file, an environment's own file, or one of the environments that hpckit ships: cpu,
    imagegen, llm or rl. The default is exp.yaml. `submit` locks and builds by itself.

    \b
    Examples:
      hpckit env lock environment.yml --gpu 1
      hpckit env build
      hpckit env shell llm
    """


@env.command()
@_env_options
@json_option
@cluster_option
def lock(as_json: bool, **flags: Any) -> None:
    """Solve an environment file again, and write its lock file beside it."""
    from hpckit.cli.terminal import print_json
    from hpckit.core import env as operations

    _, path = _call(operations.lock, flags)
    if as_json:
        print_json({"lock": str(path)})
    else:
        click.echo(path)


@env.command()
@_env_options
@click.option(
    "--force", is_flag=True, help="Build a new environment, even if one is ready. Later jobs use the new one."
)
@json_option
@cluster_option
def build(as_json: bool, **flags: Any) -> None:
    """Build an environment in storage, and print its folder."""
    from hpckit.cli.terminal import print_json
    from hpckit.core import env as operations

    _, built = _call(operations.build, flags)
    if as_json:
        print_json(_described(built))
    else:
        click.echo(built.prefix)


@env.command("list")
@json_option
@cluster_option
def list_(as_json: bool, cluster: str | None) -> None:
    """List the environments that are built."""
    from hpckit.cli import output
    from hpckit.cli.terminal import Terminal, print_json
    from hpckit.core.env import list_built
    from hpckit.core.router import Router
    from hpckit.spec.units import describe_bytes

    terminal = Terminal()
    host = Router(cluster, terminal).default()
    built = host.call(list_built, None, terminal)
    if as_json:
        print_json([*map(_described, built)])
    elif not built:
        click.echo("No environment is built yet. `hpckit submit` or `hpckit env build` builds one.", err=True)
    else:
        rows = [
            [e.key, e.kind, describe_bytes(e.size), output.ago(e.last_used), output.project_path(e.source, host)]
            for e in built
        ]
        output.print_table([["ENV", "KIND", "SIZE", "LAST USED", "BUILT FROM"], *rows])


class _TakesACommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words = list(args)
        rest = super().parse_args(ctx, args)
        typed, command = ctx.params["typed"], ctx.params["command"] or ()
        if words[-len(command) - 2 :][:2] == ["--", typed]:  # click took the command's first word for FILE
            ctx.params |= {"typed": "exp.yaml", "command": (typed, *command)}
        return rest


@env.command(cls=_TakesACommand)
@_env_options
@click.argument("command", metavar="[-- CMD...]", nargs=-1)
@cluster_option
def shell(**flags: Any) -> None:
    """Open a shell in an environment, or run a command in it."""
    from hpckit.core import env as operations

    host, program = _call(operations.shell, flags)
    host.hand_over(program)


def _call(operation: "Callable[[EnvRequest, Progress], Reply]", flags: dict[str, Any]) -> "tuple[Host, Reply]":
    from hpckit.cli.terminal import Terminal
    from hpckit.core.env import EnvRequest
    from hpckit.core.router import Router, name_on

    terminal, typed = Terminal(flags["yes"]), flags["typed"]
    host = Router(flags["cluster"], terminal).for_names([typed], overrides(flags))
    request = EnvRequest(name_on(host, typed), overrides(flags), flags.get("command", ()), flags.get("force", False))
    return host, host.call(operation, request, terminal)


def _described(built: "BuiltEnv") -> dict[str, Any]:
    from hpckit.core.run_info import timestamp

    return built._asdict() | {"prefix": str(built.prefix), "last_used": timestamp(built.last_used)}
