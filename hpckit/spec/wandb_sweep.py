"""Reading the sweep file of Weights & Biases as an experiment file. hpckit runs the search, so no agent is needed."""

import re
import shlex
from collections.abc import Mapping

from hpckit.spec import values
from hpckit.spec.problems import BadValue, Problems, shown
from hpckit.spec.yamltree import Node

_METHODS = {"grid": "grid", "random": "random", "bayes": "tpe"}
_RANGES = {"int_uniform": "int", "uniform": "uniform", "log_uniform_values": "log_uniform"}
_STYLES = {"${args}": "flags", "${args_no_hyphens}": "hydra"}
_IN_PYTHON = {
    "true": "True",
    "false": "False",
    "null": "None",
    "~": "None",
}  # An agent writes the values as Python does.
# Many programs ignore their arguments and read `wandb.config`, which takes an agent's values from this file.
_WRITE_CONFIG = r"""export WANDB_SWEEP_PARAM_PATH=$HPCKIT_RUN_DIR/hpckit-wandb-${RANK:-0}.yaml
printf '%s\n' ${args} | sed -E "s/'/''/g; s/^(--)?([^=]*)=(.*)/'\2': {value: '\3'}/; s/'None'\}$/null}/
  s/'(True|False|0|-?[1-9][0-9]*)'\}$/\1}/; s/('-?([0-9]*\.[0-9]+|[0-9]+\.|[0-9.]+[eE][-+]?[0-9]+)'\})$/!!float \1/
" >"$WANDB_SWEEP_PARAM_PATH"
"""


def as_experiment(entries: Mapping[str, Node]) -> dict[str, Node]:
    """Return the entries of an experiment file. Keys that W&B does not have, such as `gpus`, stay as they are."""
    rest = {key: node for key, node in entries.items() if key != "description"}
    where, found, own = entries["parameters"].where, Problems(), dict[str, Node]()
    if stopping := rest.pop("early_terminate", None):
        found.add(stopping.where, "hpckit does not support `early_terminate`. Remove it, or use `sweep` with `asha`.")
    with found.at(where):
        own |= _sweep(rest.pop("parameters"), rest.pop("method"), rest.pop("run_cap", None), found)
    with found.at(entries.get("command", entries["parameters"]).where):
        own |= _command(rest.pop("program", None), rest.pop("command", None))
    if (metric := rest.get("metric")) and isinstance(metric.value, dict):
        rest["metric"] = metric._replace(value={"goal": Node("minimize", metric.where), **metric.value})
    if names := {f"WANDB_{key.upper()}": rest.pop(key) for key in ("project", "entity") if key in rest}:
        own["env"] = Node(names, where)
    for key in sorted(own.keys() & rest.keys()):
        found.add(rest[key].where, f"W&B's keys set `{key}` already. Put it in a file that `extends` this one.")
    found.raise_if_any()
    return own | rest


def _command(program: Node | None, command: Node | None) -> dict[str, Node]:
    if not (given := command or program):
        raise BadValue("this sweep file of W&B names no program. Add `program: train.py`.")
    macros = {"${env}": "", "${interpreter}": "python"}
    if program:
        macros["${program}"] = values.line(program)
    typed = map(values.text, values.items(command)) if command else ("${interpreter}", "${program}", "${args}")
    words, style = [], "flags"
    for word in typed:
        if word in _STYLES:
            words.append("${args}")
            style = _STYLES[word]
        elif word not in macros and "${" in word:
            raise BadValue(f"hpckit cannot fill in {shown(word)}. Use {', '.join([*macros, *_STYLES])}.")
        elif word != "${env}":
            words.append(shlex.quote(macros.get(word, word)))
    return {"run": Node(_WRITE_CONFIG + " ".join(words), given.where), "args": Node(style, given.where)}


def _sweep(parameters: Node, method: Node, run_cap: Node | None, problems: Problems) -> dict[str, Node]:
    """Return `vars` for the parameters that have one value, and `sweep` for the others."""
    if not isinstance(parameters.value, dict):
        raise BadValue("write `parameters` like {lr: {values: [0.1, 0.01]}}.")
    own_method = _METHODS.get(values.line(method))
    if not own_method:
        problems.add(method.where, "this is not a method. Write grid, random or bayes.")
    elif own_method != "grid" and not run_cap:
        problems.add(method.where, "this search would never end. Add the number of trials, as in `run_cap: 64`.")
    elif own_method == "grid" and run_cap:
        problems.add(run_cap.where, "hpckit runs every trial of a grid. Remove `run_cap`, or use `method: random`.")
    fixed, params = {}, {}
    for name, node in parameters.value.items():
        with problems.at(node.where):
            if not isinstance(node.value, dict):
                raise BadValue(f"write {name} like {{values: [1, 2]}}, {{value: 1}} or {{min: 0.0, max: 1.0}}.")
            if node.value.keys() - {"distribution"} == {"value"}:
                fixed[name] = _as_python_writes(node.value["value"])
            else:
                params[name] = _param(name, node.value)._replace(where=node.where)
    sweep = {"params": Node(params, parameters.where), "method": Node(own_method or "grid", method.where)}
    if run_cap:
        sweep["trials"] = run_cap
    return {"vars": Node(fixed, parameters.where), "sweep": Node(sweep, parameters.where)}


def _param(name: str, given: Mapping[str, Node]) -> Node:
    keys = given.keys() - {"distribution"}
    if keys == {"values"}:
        choices = Node([_as_python_writes(item) for item in values.items(given["values"])], "")
        return Node({"choice": choices}, "")
    if others := sorted(keys - {"min", "max"}):
        raise BadValue(f"hpckit does not support `{others[0]}` for {name}. Use `value`, `values`, or `min` and `max`.")
    if len(keys) < 2:
        raise BadValue(f"{name} has no values. Give it `value`, `values`, or both `min` and `max`.")
    ends = [given["min"], given["max"]]
    distribution = "int_uniform" if all(re.fullmatch("-?[0-9]+", values.text(end)) for end in ends) else "uniform"
    if "distribution" in given:
        distribution = values.line(given["distribution"])
    if distribution not in _RANGES:
        raise BadValue(f"hpckit does not support the distribution {shown(distribution)}. Use {', '.join(_RANGES)}.")
    return Node({_RANGES[distribution]: Node(ends, "")}, "")


def _as_python_writes(node: Node) -> Node:
    if not isinstance(node.value, str):
        raise BadValue("hpckit does not support a list or a mapping as one value. Use a parameter for each part.")
    if node.plain:
        return node._replace(value=_IN_PYTHON.get(node.value.lower(), node.value))
    return node
