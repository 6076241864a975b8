"""The key `args`, which passes every var to the command as an argument."""

import re
from collections.abc import Container

from hpckit.spec import values
from hpckit.spec.problems import BadValue, shown
from hpckit.spec.yamltree import Node

STYLES = ("hydra", "flags")
PLACEHOLDER = r'"\$\{args\}"|"\$args"|\$\{args\}|\$args\b'


def read_style(node: Node) -> str | None:
    style = values.line(node).lower() if isinstance(node.value, str) else ""
    if style in values.OFF:
        return None
    if style not in STYLES:
        raise BadValue(
            f"{shown(style) if style else 'this'} is not a style of arguments. Write `hydra` for NAME=VALUE, or "
            "`flags` for --NAME=VALUE. The values go under `vars`."
        )
    return style


def shell_name(var: str) -> str:
    """Return the variable that holds a var in a job. The name of an argument, such as optim.lr, cannot be one."""
    return var if var.isidentifier() else f"HPCKIT_RUN_ARG_{var.encode().hex()}"


def with_shell_names(text: str, names: Container[str]) -> str:
    """Make `${optim.lr}` mean that var. For bash, `${batch-size}` would be $batch, or else the word `size`."""
    return re.sub(
        r"\$\{([^{}]+)\}", lambda found: f"${{{shell_name(found[1])}}}" if found[1] in names else found[0], text
    )


def is_argument(var: str) -> bool:
    return not var.startswith(("HPCKIT_", "SLURM_"))


def with_placeholder(run: str | tuple[str, ...]) -> str | tuple[str, ...]:
    """If a simple command does not say where the arguments go, they go to its end."""
    if not isinstance(run, str):
        return run if "${args}" in run else (*run, "${args}")
    if re.search(PLACEHOLDER, run):
        return run
    if re.search(r"[\n;|&<>]|(^|\s)#", run.strip().replace("\\\n", " ")):
        raise BadValue("`run` is not one simple command. Write ${args} where the arguments go.")
    return f"{run.strip()} ${{args}}"
