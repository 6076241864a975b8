"""The JSON Schema of an experiment file, for editors. It knows the keys and their shapes, and the loader all else."""

from collections.abc import Iterable
from typing import Any

from hpckit.spec import arguments, notify, outcomes, sweep, training
from hpckit.spec.repos import Repo
from hpckit.spec.settings import ALIASES, KEYS

Schema = dict[str, Any]

# YAML gives a type to what the loader reads as text. Null removes a value that another file has set.
_TEXT: Schema = {"type": ["string", "number", "boolean", "null"]}
_COUNT: Schema = {"type": ["integer", "string", "null"], "minimum": 1, "pattern": r"^\s*\+?[0-9]"}
_OFF: Schema = {"enum": [False, "no", "off", "none", None]}
_SWITCH: Schema = {"enum": [True, "yes", "on", *_OFF["enum"]]}


def _one_of(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def _list_of(item: Schema) -> Schema:
    return _one_of(item, {"type": "array", "items": item})


def _mapping_of(value: Schema) -> Schema:
    return {"type": ["object", "null"], "additionalProperties": value}


def _object(names: Iterable[str], required: str = "", /, **shapes: Schema) -> Schema:
    properties = {name: shapes.get(name, _TEXT) for name in names}
    schema: Schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return schema | ({"required": [required]} if required else {})


def _choice(names: Iterable[str]) -> Schema:
    return {"enum": [*names, None]}


_TEXTS = _list_of(_TEXT)
_REPO_KEYS = [name for name in Repo._fields if name != "kind"]
_REPOS = _list_of(_one_of(_TEXT, _object(_REPO_KEYS, "repo", include=_TEXTS, exclude=_TEXTS, config=_TEXTS)))
_COMBINATIONS = _list_of(_mapping_of(_TEXT))
_SWEEP = _object(
    sweep.KEYS,
    params=_one_of(_mapping_of(_one_of(_TEXTS, _mapping_of(_TEXTS))), _COMBINATIONS),
    combinations=_COMBINATIONS,
    method=_choice(sweep.METHODS),
    asha=_one_of(_object(sweep.Asha._fields, "min_step"), {"type": "null"}),
)
_METRIC = _object(outcomes.Metric._fields, "name", goal=_choice(outcomes.GOALS), summary=_choice(outcomes.SUMMARIES))
_NOTIFY = _object(notify.Notify._fields, "to", to=_TEXTS, on=_list_of(_choice(notify.EVENTS)))
_VENV = _object(("file", "extras", "groups", "package"), "file", extras=_TEXTS, groups=_TEXTS)

_SHAPES: dict[str, tuple[Schema, str]] = {
    "name": (_TEXT, "Runs are called NAME-1, NAME-2 and so on."),
    "run": (_TEXTS, "This is the command, as bash or as a list of words."),
    "vars": (_mapping_of(_TEXT), "These are the experiment's variables. -s NAME=VALUE changes one."),
    "args": (_one_of(_choice(arguments.STYLES), _OFF), "This passes every var to the command, in place of ${args}."),
    "wandb_config": (
        _object(("strings", "floats"), strings=_TEXTS, floats=_TEXTS),
        "The program also gets its vars in wandb.config. A sweep file of W&B sets this.",
    ),
    "env": (_mapping_of(_TEXT), "These are environment variables, in which $NAME is expanded."),
    "secrets": (_TEXTS, "These are the names of secrets. Their values come from the environment or from .env."),
    "partition": (_TEXTS, "This is a Slurm partition, a server, a cloud or `local`."),
    "nodes": (_COUNT, "This is the number of nodes."),
    "gpus": (_TEXT, "These are the GPUs of each node, such as 2 or a100:2. Trials may have a fraction."),
    "cpus": (_COUNT, "This is the number of CPUs of each node."),
    "mem": (_TEXT, "This is the memory of each node, such as 64G."),
    "time": (_TEXT, "This is the time limit, such as 90m, 6h or 2-00:00:00."),
    "account": (_TEXT, "This is the Slurm account."),
    "qos": (_TEXT, "This is the Slurm QOS."),
    "constraint": (_TEXT, "The nodes must have these features."),
    "sbatch": (_mapping_of(_TEXTS), "These are other options of sbatch, by their long names."),
    "modules": (_TEXTS, "The job loads these environment modules."),
    "conda": (_one_of(_TEXT, _object(("file", "environment"), "file")), "This is a conda env, or its file."),
    "venv": (_one_of(_TEXT, _VENV), "This is a venv, a requirements.txt or a uv.lock."),
    "container": (_one_of(_TEXT, _object(("image", "mounts"), "image", mounts=_TEXTS)), "The job runs in this image."),
    "build": (_TEXTS, "This bash runs once, while the environment is built."),
    "inputs": (_TEXTS, "The job reads these files and folders from their own places."),
    "outputs": (_TEXTS, "The job starts without these files and folders."),
    "setup": (_TEXTS, "This bash runs in the job, before the command."),
    "prepare": (_TEXTS, "This bash runs once before the job is queued, where there is internet access."),
    "models": (_REPOS, "These models are downloaded before the job is queued."),
    "datasets": (_REPOS, "These data sets are downloaded before the job is queued."),
    "launcher": (_one_of(_choice(training.LAUNCHERS), _OFF), "This starts the command once for each rank."),
    "procs": (_COUNT, "This is the number of ranks on each node, if the job has no GPUs."),
    "requeue": (_one_of(_COUNT, {"const": 0}, _OFF), "The job is restarted up to this many times."),
    "warn": (_one_of(_SWITCH, _object(training.Notice._fields)), "This is the warning before the time limit."),
    "recover": (
        _one_of(_SWITCH, _object(training.Recover._fields, retries=_COUNT)),
        "The program is restarted after a hang or a node's fault.",
    ),
    "on_resume": (_mapping_of(_TEXT), "These vars have other values in every attempt but the first."),
    "notify": (_one_of(_TEXTS, _NOTIFY), "Notices go to this mail address, Apprise URL or $VARIABLE."),
    "metric": (_one_of(_TEXT, _METRIC), "This value stands for the run, and ranks the trials of a sweep."),
    "results": (_one_of(_object(outcomes.Results._fields), {"type": "null"}), "The results are pushed to the Hub."),
    "sweep": (_one_of(_SWEEP, {"type": "null"}), "The experiment runs once for each of these values."),
    "after": (_TEXTS, "The job waits for these runs or steps, and starts with their outputs."),
    "pip": (_TEXTS, "On a cloud, these packages are installed."),
    "image": (_TEXT, "On a cloud, the machine has this Docker image."),
    "disk": (_TEXT, "On a cloud, the machine has a disk of this size."),
    "max_price": (_TEXT, "On a cloud, the job pays at most this many dollars an hour."),
    "max_cost": (_TEXT, "On a cloud, the run costs at most this many dollars."),
    "extends": (_TEXTS, "This file starts from the settings of these files."),
    "steps": (_mapping_of({"$ref": "#/definitions/step"}), "These are the steps of a pipeline, by name."),
}


def experiment_schema() -> Schema:
    """`run` is not required, because a file may get it from another one."""
    properties = {key: {"description": _SHAPES[key][1], **_SHAPES[key][0]} for key in KEYS}
    properties |= {alias: properties[key] for alias, key in ALIASES.items()}
    in_step = {key: {"$ref": f"#/properties/{key}"} for key in properties if key not in ("name", "steps")}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "hpckit experiment",
        **_object(properties, **properties),
        "definitions": {"step": _object(in_step, **in_step) | {"type": ["object", "null"]}},
    }
