"""The key `wandb_config`, which gives a program its vars in `wandb.config`, as an agent of W&B does."""

from typing import NamedTuple

from hpckit.spec import values
from hpckit.spec.problems import BadValue
from hpckit.spec.yamltree import Node


class WandbConfig(NamedTuple):
    """A value that is not listed here has the type that it has in Python, such as 8, 1e-5, True or None."""

    strings: tuple[str, ...] = ()  # NAME for every value of a var, or NAME=VALUE for one
    floats: tuple[str, ...] = ()  # the vars for which 1 means 1.0


def read_wandb_config(node: Node) -> WandbConfig:
    if not isinstance(node.value, dict):
        raise BadValue("write it like `wandb_config: {strings: [version], floats: [lr]}`.")
    given = values.entries(node, WandbConfig._fields, "wandb_config")
    return WandbConfig(**{key: tuple(map(values.text, values.items(entry))) for key, entry in given.items()})
