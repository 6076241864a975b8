"""One layer of experiment settings: a file, a config's `defaults`, or flags."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from hpckit.spec import sbatch_options, values
from hpckit.spec.experiment import KEY_TABLE
from hpckit.spec.problems import BadValue, Problems, did_you_mean, shown
from hpckit.spec.yamltree import Node


class Setting(NamedTuple):
    value: Any  # None unsets the value of an earlier layer.
    where: str


Layer = dict[str, Setting]  # An entry of a mapping has a key like `vars.lr`, so layers merge entry by entry.

_EXAMPLES = {
    "vars": "lr: 3e-4",
    "env": "WANDB_MODE: offline",
    "sbatch": "mail-type: END",
    "on_resume": "init_from: resume",
}
MAPPINGS = tuple(_EXAMPLES)
ALIASES = {"gpu": "gpus"}
# What other tools call the same thing.
_FOREIGN = {
    **dict.fromkeys(("command", "commands", "cmd", "script"), "run"),
    **dict.fromkeys(("memory", "ram", "mem_gb"), "mem"),
    **dict.fromkeys(("walltime", "timeout", "time_limit", "timeout_min"), "time"),
    **dict.fromkeys(("cores", "cpus_per_task"), "cpus"),
    **dict.fromkeys(("gres", "gpus_per_node", "accelerators"), "gpus"),
    **dict.fromkeys(("params", "variables"), "vars"),
    **dict.fromkeys(("nproc", "nproc_per_node", "processes"), "procs"),
    **dict.fromkeys(("max_restarts", "restarts", "retries", "max_num_timeout"), "requeue"),
    **dict.fromkeys(("signal", "signal_delay_s"), "warn"),
    **dict.fromkeys(("needs", "depends", "depends_on", "dependencies", "dependency"), "after"),
    **dict.fromkeys(("stages", "jobs", "pipeline"), "steps"),
    **dict.fromkeys(("email", "mail", "notifications", "webhook"), "notify"),
    "queue": "partition",
    "environment": "env",
    "job_name": "name",
}
KEYS = (*KEY_TABLE, *MAPPINGS, "extends", "steps")


def read_layer(entries: Mapping[str, Node], base: str, problems: Problems) -> Layer:
    """Read the keys of one layer. `base` leads from the experiment's folder to the folder of the layer's file."""
    layer: Layer = {}
    for typed, node in entries.items():
        key = ALIASES.get(typed, typed)
        with problems.at(node.where):
            if key in layer:
                raise BadValue(f"`{key}` is set twice, under two spellings. Keep one.")
            if key in MAPPINGS:
                layer |= _read_mapping(key, node, problems)
            elif key in KEY_TABLE:
                layer[key] = Setting(None, node.where)  # After a mistake, `run` must not also be called missing.
                if not node.is_null:
                    layer[key] = Setting(_read_value(key, node, base), node.where)
                elif key == "run":
                    raise BadValue("the command is empty. Write one, such as `run: python train.py`.")
            elif key in KEYS:
                raise BadValue(f"`{key}` belongs in an experiment file. Move it there.")
            else:
                raise BadValue(_unknown_setting(typed))
    return layer


def mapping(node: Node, example: str) -> dict[str, Node]:
    if node.is_null:
        return {}
    if not isinstance(node.value, dict):
        raise BadValue(f"expected lines of `key: value`, with a space after the colon, such as `{example}`.")
    return node.value


def unknown_key(key: str, known: Iterable[str]) -> str:
    guess = did_you_mean(key, known)
    hint = f"Did you mean `{guess}`?" if guess else f"The keys are: {', '.join(known)}."
    return f"unknown key {shown(key)}. {hint}"


def _unknown_setting(key: str) -> str:
    plain = key.lower().replace("-", "_")
    if plain in _FOREIGN:
        return f"unknown key {shown(key)}. Did you mean `{_FOREIGN[plain]}`?"
    if plain in ("mem_per_cpu", "mem_per_gpu", "ntasks", "ntasks_per_node", "exclude", "exclusive", "mail_type"):
        return f"unknown key {shown(key)}. Put sbatch's own options under `sbatch:`."
    return unknown_key(key, KEYS)


def _read_mapping(key: str, node: Node, problems: Problems) -> Layer:
    layer: Layer = {}
    for name, entry in mapping(node, _EXAMPLES[key]).items():
        with problems.at(entry.where):
            if key == "sbatch":
                name = sbatch_options.option_name(name)
                value = sbatch_options.option_value(name, entry)
            else:
                name = values.env_name(name) if key == "env" else values.var_name(name)
                value = values.text(entry)
            layer[f"{key}.{name}"] = Setting(value, entry.where)
    return layer


def _read_value(name: str, node: Node, base: str) -> Any:
    key = KEY_TABLE[name]
    value = key.read(node)
    return key.rebase(value, base) if key.rebase else value
