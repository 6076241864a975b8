"""Finds mistakes in the commands of an experiment, which would otherwise show only after the wait in the queue."""

import os
import re
import shutil
from collections.abc import Iterator

from hpckit.checks import pasted_text
from hpckit.errors import HpckitError
from hpckit.runs.store import Warn
from hpckit.spec.experiment import Experiment
from hpckit.spec.problems import Problems, did_you_mean
from hpckit.spec.units import plural
from hpckit.util import processes

_WORD_CHARACTERS = set("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789 $%+,-./:=@_")
_BASH_KEYWORDS = {"case", "coproc", "do", "done", "elif", "else", "esac", "fi", "for", "function", "if", "in"}
_BASH_KEYWORDS |= {"select", "then", "time", "until", "while"}


def check_text(experiment: Experiment, problems: Problems, warn: Warn) -> None:
    """Report invalid bash as a problem, and warn about anything that is valid but probably not intended."""
    finders = (_unexpanded_variables, pasted_text.in_experiment, _declared_for_a_trap, _rank_layout, _fixed_rank_count)
    for find_warnings in finders:
        for warning in find_warnings(experiment):
            warn(warning)
    if not shutil.which("bash"):
        raise HpckitError("Jobs are bash scripts, but bash is not on PATH. Install it.")
    for key, text in (("prepare", experiment.prepare), ("setup", experiment.setup), ("run", experiment.run)):
        if isinstance(text, str) and not _is_only_words(text):
            _check_syntax(experiment, key, text, problems)


def _is_only_words(text: str) -> bool:
    """Such a command is always valid, so bash need not be started to check it."""
    return set(text) <= _WORD_CHARACTERS and _BASH_KEYWORDS.isdisjoint(text.split())


def _check_syntax(experiment: Experiment, key: str, text: str, problems: Problems) -> None:
    done = processes.run(["bash", "-O", "extglob", "-n"], input=os.fsencode(text), capture_output=True)
    if error := re.search(r"line (\d+): (?:warning: )?(.*)", done.stderr.decode(errors="replace")):
        place = f"line {error[1]} of `{key}`" if "\n" in text else f"`{key}`"
        problems.add(experiment.where(key), f"{place} is not valid bash: {error[2]}. Check its quoting.")


def _unexpanded_variables(experiment: Experiment) -> Iterator[str]:
    for name, value in experiment.env.items():
        if match := re.search(r"^~/|\$\(|\$\{\w+[^\w}]", value):
            yield (
                f"In {name}, `{match[0]}` stays as text, because `env` expands only $NAME. "
                "Write $HOME instead of ~, or set the variable in `setup`."
            )
    if isinstance(experiment.run, str):
        return  # Bash expands the variables in a string.
    for name in re.findall(r"\$\{(\w+)\}", " ".join(experiment.run)):
        if name not in experiment.vars and not (name == "args" and experiment.args):
            guess = did_you_mean(name, experiment.vars)
            fix = f"Did you mean ${{{guess}}}?" if guess else "To expand it, write the command as one string."
            yield f"${{{name}}} is not a var, so the program gets it as text. {fix}"


def _declared_for_a_trap(experiment: Experiment) -> Iterator[str]:
    """The script keeps such a variable by an ERR trap, which the user's own ERR trap would replace."""
    text = experiment.command_text
    if "ERR" not in text or not re.search(r"\btrap .*\bEXIT\b", text):
        return
    if match := re.search(r"(?m)(?:^|; *)(declare|typeset) +(?!-\w*g)(?:-\w+ +)*(\w+)=", text):
        yield (
            f"If the job fails, your EXIT trap may find ${match[2]} empty, because your commands run in a function. "
            f"Write `{match[1]} -g` to keep the variable."
        )


def _rank_layout(experiment: Experiment) -> Iterator[str]:
    ranks = experiment.ranks_per_node
    if experiment.cpus and experiment.cpus < ranks:
        cpus = plural(experiment.cpus, "CPU")
        yield f"{ranks} ranks will share {cpus}, because `cpus` is the number for the whole node, not for each rank."
    if experiment.launcher and experiment.procs not in (None, ranks) and experiment.where("gpus") not in ("--gpu", ""):
        yield f"`procs` is ignored, because the job has GPUs. There is one rank for each GPU, {ranks} on a node."
    if experiment.warning and isinstance(experiment.run, str) and re.search(r"(?m)(^|[;&]) *srun ", experiment.run):
        yield (
            "The tasks of your own srun may get no time to save: Slurm sends them TERM when preemption begins, "
            "and `warn.signal` may kill them. Use `launcher: srun` or `launcher: torchrun` instead."
        )


def _fixed_rank_count(experiment: Experiment) -> Iterator[str]:
    """If the user's own torchrun command has a fixed number of ranks, that number does not follow `--gpu`."""
    gpus = experiment.gpu_count
    if not gpus or experiment.launcher or "--nproc" not in experiment.command_text:
        return  # This saves most submits from compiling the patterns below.
    code = re.sub(r"(?m)(^|\s)#.*", "", experiment.command_text)
    counts = re.findall(r"--nproc[-_]per[-_]node[= ]+(\S+)", code)
    launchers = re.findall(r"(?<!\S)(?:torchrun|torch\.distributed\.\w+|deepspeed|accelerate|mpirun)\s", code)
    divides_gpus = re.search(r"CUDA_VISIBLE_DEVICES|--ntasks(?!-per-node[= ]1\b)|\s&(?:\s|$)", code)
    if len(counts) != 1 or len(launchers) != 1 or divides_gpus:
        return  # Other commands may use the remaining GPUs.
    ranks = counts[0].strip("\"'")
    if re.fullmatch("[0-9]{1,4}", ranks) and int(ranks) != gpus:
        yield (
            f"The command starts {plural(int(ranks), 'rank')} on a node, and the job has {plural(gpus, 'GPU')} there. "
            "To start one rank for each GPU, write --nproc_per_node=gpu."
        )
