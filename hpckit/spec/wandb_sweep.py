"""Reading the sweep file of Weights & Biases as an experiment file. hpckit runs the search, so no agent is needed."""

import json
import re
import shlex
from collections.abc import Mapping

import yaml

from hpckit.spec import values
from hpckit.spec.problems import BadValue, Problems, shown
from hpckit.spec.yamltree import Node

_METHODS = {"grid": "grid", "random": "random", "bayes": "tpe"}
_RANGES = {"int_uniform": "int", "uniform": "uniform", "log_uniform_values": "log_uniform"}
_STYLES = {"${args}": "flags", "${args_no_hyphens}": "hydra"}
# YAML 1.1 takes 1e-5 for text, but W&B's server takes it for a number.
_EXPONENT = r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+"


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
    return {"run": Node(" ".join(words), given.where), "args": Node(style, given.where)}


def _sweep(parameters: Node, method: Node, run_cap: Node | None, problems: Problems) -> dict[str, Node]:
    """Return `vars` for the parameters that have one value, `sweep` for the others, and the types of all."""
    if not isinstance(parameters.value, dict):
        raise BadValue("write `parameters` like {lr: {values: [0.1, 0.01]}}.")
    own_method = _METHODS.get(values.line(method))
    if not own_method:
        problems.add(method.where, "this is not a method. Write grid, random or bayes.")
    elif own_method != "grid" and not run_cap:
        problems.add(method.where, "this search would never end. Add the number of trials, as in `run_cap: 64`.")
    elif own_method == "grid" and run_cap:
        problems.add(run_cap.where, "hpckit runs every trial of a grid. Remove `run_cap`, or use `method: random`.")
    fixed, params, strings, floats = {}, {}, [], []
    for name, node in parameters.value.items():
        with problems.at(node.where):
            if not isinstance(node.value, dict):
                raise BadValue(f"write {name} like {{values: [1, 2]}}, {{value: 1}} or {{min: 0.0, max: 1.0}}.")
            if node.value.keys() - {"distribution"} == {"value"}:
                fixed[name] = _as_argument(node.value["value"])
                strings += _strings(name, [node.value["value"]])
            elif node.value.keys() - {"distribution"} == {"values"}:
                choices = values.items(node.value["values"])
                params[name] = Node({"choice": Node([*map(_as_argument, choices)], "")}, node.where)
                strings += _strings(name, choices)
            else:
                kind, ends = _range(name, node.value)
                params[name] = Node({kind: Node(ends, "")}, node.where)
                if kind != "int":
                    floats.append(Node(name, ""))
    sweep = {"params": Node(params, parameters.where), "method": Node(own_method or "grid", method.where)}
    if run_cap:
        sweep["trials"] = run_cap
    types = {"strings": Node(strings, ""), "floats": Node(floats, "")}
    return {
        key: Node(value, parameters.where)
        for key, value in (("vars", fixed), ("sweep", sweep), ("wandb_config", types))
    }


def _range(name: str, given: Mapping[str, Node]) -> tuple[str, list[Node]]:
    """Return hpckit's name for the distribution, and its two ends."""
    keys = given.keys() - {"distribution"}
    if others := sorted(keys - {"min", "max"}):
        raise BadValue(f"hpckit does not support `{others[0]}` for {name}. Use `value`, `values`, or `min` and `max`.")
    if len(keys) < 2:
        raise BadValue(f"{name} has no values. Give it `value`, `values`, or both `min` and `max`.")
    ends = [_as_argument(given["min"]), _as_argument(given["max"])]
    distribution = "int_uniform" if all(re.fullmatch("-?[0-9]+", values.text(end)) for end in ends) else "uniform"
    if "distribution" in given:
        distribution = values.line(given["distribution"])
    if distribution not in _RANGES:
        raise BadValue(f"hpckit does not support the distribution {shown(distribution)}. Use {', '.join(_RANGES)}.")
    return _RANGES[distribution], ends


def _strings(name: str, choices: list[Node]) -> list[Node]:
    """Return this parameter's entries for the `strings` of `wandb_config`."""
    texts = [values.text(node) for node in choices if isinstance(_value(node), str)]
    others = [_as_argument(node).value for node in choices if not isinstance(_value(node), str)]
    if not others:
        return [Node(name, "")]
    if both := [text for text in texts if text in others]:
        raise BadValue(
            f"{name} has {shown(both[0])} both with and without quotes, and hpckit cannot tell them apart. Keep one."
        )
    return [Node(f"{name}={text}", "") for text in texts]


def _as_argument(node: Node) -> Node:
    """An agent writes a value as Python does. 1e-5 can stay as it is, because it means the same as Python's 1e-05."""
    value = _value(node)
    return node if re.fullmatch(_EXPONENT, values.text(node)) else node._replace(value=str(value))


def _value(node: Node) -> object:
    """Return the value as W&B reads it, which is with `yaml.safe_load`."""
    if not isinstance(node.value, str):
        raise BadValue("hpckit does not support a list or a mapping as one value. Use a parameter for each part.")
    text = node.value
    if not text.replace("\n", "").replace("\t", "").isprintable():
        raise BadValue(f"hpckit does not support the unprintable character in {shown(text)}. Remove it.")
    if not node.plain:
        return text
    loader = yaml.SafeLoader("")
    tag = loader.resolve(yaml.ScalarNode, text, (True, False))  # type: ignore[no-untyped-call]
    try:
        value = float(text) if re.fullmatch(_EXPONENT, text) else loader.construct_object(yaml.ScalarNode(tag, text))
        json.dumps(value, allow_nan=False)  # W&B sends the file to its server as JSON.
    except (ValueError, TypeError, yaml.YAMLError):
        raise BadValue(f"YAML does not read {shown(text)} as text or as a finite number. Put it in quotes.") from None
    return value
