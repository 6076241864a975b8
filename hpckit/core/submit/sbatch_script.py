"""Reading the user's own sbatch script. It runs unchanged in the live folder, and hpckit only watches it."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from hpckit.backends.request import with_summary
from hpckit.errors import InputError
from hpckit.runs.batch import Batch
from hpckit.runs.kinds import SbatchScript
from hpckit.script.committed import READS_SECRETS, RENDERED, UNPREPARED
from hpckit.script.directives import options_for
from hpckit.slurm.batch_script import BatchScript, Directive, long_name, read_batch_script
from hpckit.slurm.request import Options, read_request
from hpckit.spec import load, values
from hpckit.spec.experiment import LOCAL, Experiment
from hpckit.spec.load import Overrides
from hpckit.spec.problems import Problems
from hpckit.spec.sbatch_options import CLASHES
from hpckit.spec.site import Site
from hpckit.spec.text import read_raw_text
from hpckit.util.files import for_display
from hpckit.util.progress import Progress

_SUFFIXES = (".sbatch", ".slurm", ".sh", ".bash", ".sub", ".job", ".slrm")
_UNTRACKABLE = ("wait", "test-only", "wrap", "quiet", "help", "usage", "version")
_PATHS = ("output", "error", "chdir", "input")
_READ_BY_SLURM: tuple[str, ...] = (
    "time",
    "partition",
    "nodes",
    "array",
    "account",
    "qos",
    "constraint",
    "dependency",
    "mem",
)
_READ_BY_SLURM += tuple(option for options in CLASHES.values() for option in options)
# A flag replaces every option of the script that says the same in other words.
_RIVALS = {"mem": ("mem-per-cpu", "mem-per-gpu"), "cpus-per-task": ("cpus-per-gpu",)}


def is_batch_script(path: Path) -> bool:
    if path.suffix in (".yaml", ".yml") or not os.path.isfile(path):
        return False
    return path.suffix in _SUFFIXES or (os.path.getsize(path) < 2**20 and b"#SBATCH" in path.read_bytes())


def load_script(
    file: Path, batch: Batch, flags: Mapping[str, str], site: Site, problems: Problems, progress: Progress
) -> tuple[Experiment, SbatchScript]:
    """`batch` has the arguments and the folder. The result has a copy with the other fields filled in."""
    label, raw = for_display(file), read_raw_text(file, errors="surrogateescape")
    line_end = "\r\n" if "\n" in raw else "\r"  # any other CR is the script's own text
    text = raw.replace(line_end, "\n")
    if text != raw:
        line = raw[: raw.index(line_end)].count("\n") + 1
        progress.warn(f"{label}:{line}: Slurm refuses Windows line ends (CRLF). hpckit submits a copy without them.")
    if not re.match(r"#![ \t]*\S", text) or "\0" in text:
        raise InputError(f"{label}:1: Slurm needs a text file that names its interpreter. Start it with #!/bin/bash.")
    script = read_batch_script(text, label, problems)
    _check_directives(script, label, problems, progress)
    if (made := re.search(rf"{RENDERED}(.*?): ", text)) and (UNPREPARED in text or READS_SECRETS in text):
        progress.warn(f"This script's env, models and secrets are left to you. Submitting {made[1]} sees to them.")

    keys = {key: text for key, text in flags.items() if key != "array" and not key.startswith("sbatch.")}
    flagged = load.apply(Experiment("job", ""), Overrides(keys), problems)
    own: dict[str, str | bool] = {name: directive.value for name, directive in script.components[0].items()}
    plain = _plain_options(flags, problems)
    command_line = plain | _command_line(flagged, flags, batch, own | plain, site)
    if flagged.cpus and read_request({**own, "cpus-per-task": "1"}).total_cpus > read_request(own).nodes:
        problems.add(
            "--cpus", f"it applies to a whole node, and {label} has several tasks. Change its --cpus-per-task instead."
        )
    if flagged.gpus and "gpus-per-task" in own:
        problems.add("--gpu", f"it applies to a whole node, and {label} has --gpus-per-task. Change that instead.")
    replaced = {rival for name in command_line for rival in _RIVALS.get(name, ())}
    options = {name: value for name, value in own.items() if name not in replaced} | command_line
    others = [{name: directive.value for name, directive in part.items()} for part in script.components[1:]]

    job_name = str(options["job-name"])
    is_array = "array" in options
    folder = os.path.normpath(os.path.join(batch["submit_dir"], str(options.get("chdir", "."))))
    logs = [options.get("output", "slurm-%A_%a.out" if is_array else "slurm-%j.out"), options.get("error")]
    batch = Batch(**batch)
    batch.update({"workdir": folder, "job_name": job_name, "is_array": is_array, "logs": [str(p) for p in logs if p]})
    origins = {f"sbatch.{name}": f"{label}:{directive.line}" for name, directive in script.components[0].items()}
    origins |= {f"sbatch.{name}": "--array" if name == "array" else "--sbatch" for name in plain}
    experiment = Experiment(
        name=values.name_from(job_name if "job-name" in own or "name" in flags else Path(job_name).stem),
        run=(batch["file_name"], *batch["arguments"]),
        partition=flagged.partition,
        origins={"file": label, **origins, **{key: where for key, where in flagged.origins.items() if where}},
    )
    return with_summary(experiment, options), SbatchScript(
        batch, text, _header_without(replaced, script), [options, *others], command_line
    )


def new_batch(file: Path, arguments: Sequence[str]) -> Batch:
    here = os.getcwd()
    return Batch(
        file_name=file.name,
        arguments=list(arguments),
        submit_dir=here,
        workdir=here,
        job_name="",
        is_array=False,
        logs=[],
    )


def _command_line(
    flagged: Experiment, flags: Mapping[str, str], batch: Batch, own: Options, site: Site
) -> dict[str, str | bool]:
    spelling = next((name for name in ("gpus-per-node", "gpus", "gres") if name in own), site.gpu_option)
    options = options_for(flagged, Site(gpu_option=spelling, omit=("no-requeue",)))
    if flagged.gpus and not flagged.gpus.number and spelling in own:
        options[spelling] = "none" if spelling == "gres" else "0"
    if flagged.partition == LOCAL:
        options.pop("partition", None)
    if "name" in flags or "job-name" not in own:  # Slurm would name it after hpckit's wrapper
        options["job-name"] = flagged.name if "name" in flags else batch["file_name"]
    return options


def _plain_options(flags: Mapping[str, str], problems: Problems) -> dict[str, str | bool]:
    """The options from --array and --sbatch. A script may have any, even those that hpckit sets for an experiment."""
    options: dict[str, str | bool] = {}
    for key, text in flags.items():
        if key == "array" or key.startswith("sbatch."):
            name = long_name(key.removeprefix("sbatch.").replace("_", "-"))
            if name == "array" and not re.fullmatch(r"[0-9][0-9,:%-]*", text):
                problems.add("--array", "this is not a list of tasks. Write it like 0-9, 1,3,5 or 0-99%10.")
            elif name in _UNTRACKABLE or not re.fullmatch(r"[a-z][a-z0-9-]+", name):
                problems.add("--sbatch", f"hpckit cannot pass --{name}. Give the long name of another option.")
            else:
                options[name] = text or True
    return options


def _header_without(replaced: set[str], script: BatchScript) -> list[str]:
    """Remove the options that a flag replaces. sbatch would refuse them beside the flag, and not let the flag win."""
    header = list(script.header)
    for name in replaced & script.components[0].keys():
        index = script.components[0][name].line - 2
        header[index] = re.sub(rf"--{name}(=|\s+)[^\s#]+", "", header[index])
    return header


def _check_directives(script: BatchScript, label: str, problems: Problems, progress: Progress) -> None:
    if script.ignored:
        more = f" and the {len(script.ignored) - 1} after it" if script.ignored[1:] else ""
        progress.warn(
            f"{label}:{script.ignored[0]}: Slurm ignores this directive{more}. Put it above the first command."
        )
    for name, directive in (pair for component in script.components for pair in component.items()):
        where = f"{label}:{directive.line}"
        if name in _UNTRACKABLE:
            problems.add(where, f"hpckit cannot track a job with --{name}. Remove it.")
        elif variable := _variable_in(name, directive):
            message = f"Slurm expands nothing in a directive, so {variable} stays as text."
            fix = " Write the value out" + (
                ", or use %u for the user and %j for the job." if name in _PATHS[:2] else "."
            )
            # In a file's name or a label, the text is only ugly. In a folder or a resource, the job is lost.
            in_folder = name in _PATHS and variable in (
                str(directive.value) if name == "chdir" else os.path.dirname(str(directive.value))
            )
            if in_folder or name in _READ_BY_SLURM:
                problems.add(where, message + fix)
            else:
                progress.warn(f"{where}: {message}{fix}")


def _variable_in(name: str, directive: Directive) -> str | None:
    match = re.search(r"\$(\w+|\{[^}]*\}|\()" + ("|^~" if name in _PATHS else ""), str(directive.value))
    return match[0] if match else None
