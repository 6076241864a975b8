"""The experiment's `setup` and `run`, and the steps that launch, warn and requeue them."""

import re

from hpckit.script import quoting
from hpckit.script.layout import Script
from hpckit.spec.arguments import PLACEHOLDER, is_argument, shell_name, with_shell_names
from hpckit.spec.experiment import Experiment
from hpckit.spec.training import LAUNCHERS

# When `set -e` ends the shell, bash 5 drops a function's variables before the EXIT trap runs. `exit` keeps them.
_EXIT_ON_ERROR = """set -E; trap 'hpckit_code=$?; [[ $- != *e* ]] || exit "$hpckit_code"' ERR # for your EXIT trap"""


def command_text(experiment: Experiment) -> str:
    run = experiment.run
    if isinstance(run, str):
        text = with_shell_names(run, experiment.vars)
    else:
        argv = [with_shell_names(word, experiment.vars) for word in run]
        text = quoting.command_line(argv, [*map(shell_name, experiment.vars), *(["args"] if experiment.args else [])])
    if not experiment.args:
        return text
    words = [_argument(name, experiment) for name in experiment.vars if is_argument(name)]
    return re.sub(PLACEHOLDER, lambda _: " ".join(words), text)


def _argument(name: str, experiment: Experiment) -> str:
    """The value comes from a variable, so it stays text, and each trial and each attempt has its own."""
    variable = shell_name(name)
    if experiment.args == "flags":
        return f'"--{name}=${{{variable}}}"'
    if name.startswith("~"):  # Hydra removes a key with ~NAME.
        return f'"{name}${{{variable}:+=${variable}}}"'
    return f'"{name}=${{{variable}}}"'


def users_lines(text: str) -> str:
    """The user's bash, in a form that cannot run on into the script's next line."""
    return f"{text}\n" if text.endswith(("\\", "\n")) else text


def add_setup(script: Script, experiment: Experiment, names_failing_line: bool = False) -> None:
    text = experiment.command_text
    if re.search(r"\bERR\b", text):
        names_failing_line = False
    elif "trap" in text and re.search(r"\b(declare|typeset)\b", text):
        script.experiment.append(_EXIT_ON_ERROR)
        names_failing_line = False
    if not experiment.setup:
        return
    if experiment.launcher:
        script.experiment.append("hpckit_begin_setup")
    lines = [users_lines(with_shell_names(experiment.setup, experiment.vars))]
    script.experiment += ["hpckit_name_failing_line", *lines, "hpckit_end_setup"] if names_failing_line else lines


def add_run(script: Script, experiment: Experiment) -> None:
    command = command_text(experiment)
    script.experiment += _wandb_config_lines(experiment)
    if not experiment.launcher:
        # If the function returned, an EXIT trap would not see what the user has declared. Bash 4 might not run it.
        script.experiment += [users_lines(command), "exit"]
        return
    ranks = experiment.ranks_per_node
    has_too_few_cpus = experiment.launcher == "srun" and experiment.cpus is not None and 0 < experiment.cpus < ranks
    script.set(launcher=experiment.launcher, ranks=ranks, overcommit=has_too_few_cpus)
    end = quoting.delimiter(command)
    script.experiment += [f"hpckit_launch <<'{end}'", command, end]
    script.unreached |= {f"hpckit_{other}_node" for other in LAUNCHERS if other != experiment.launcher}
    if experiment.launcher == "srun":
        script.unreached.add("hpckit_mask_term")
    if not experiment.setup:
        script.unreached.add("hpckit_share_setup")
    if not (experiment.warning and experiment.warning.signal):
        script.unreached.add("hpckit_send_warning")


def _wandb_config_lines(experiment: Experiment) -> list[str]:
    """Many programs ignore their arguments and read `wandb.config`, which takes an agent's values from this file."""
    if not (types := experiment.wandb_config):
        return []
    lines = ["export WANDB_SWEEP_PARAM_PATH=$HPCKIT_RUN_DIR/hpckit-wandb.yaml", "{", "  echo wandb_version: 1"]
    for name in filter(is_argument, experiment.vars):
        variable = f'"${{{shell_name(name)}}}"'
        if name in types.strings:
            lines.append(f"  hpckit_wandb_string {quoting.word(name)} {variable}")
        elif name in types.floats:
            lines.append(f"  hpckit_wandb_float {quoting.word(name)} {variable}")
        else:
            texts = [entry.partition("=")[2] for entry in types.strings if entry.startswith(f"{name}=")]
            lines.append(" ".join(["  hpckit_wandb_value", quoting.word(name), variable, *map(quoting.word, texts)]))
    return [*lines, '} >"$WANDB_SWEEP_PARAM_PATH"']


def add_warning(script: Script, experiment: Experiment) -> None:
    """Add the settings of `hpckit_run_warned`, and what follows it: a requeue, if the experiment asks for that."""
    assert experiment.warning
    before, signal = experiment.warning
    script.set(restarts=experiment.requeue or None, warn_before=before, warn_signal=signal)
    if not signal:
        script.unreached.add("hpckit_send_warning")
    after_warning = "hpckit_requeue_if_paused" if experiment.requeue else "hpckit_fail_if_stopped_early"
    script.main += [after_warning, "hpckit_wait_for_saving"]


def shellcheck_exceptions(experiment: Experiment, has_name: bool) -> list[str]:
    """The comment that keeps shellcheck from taking typographic quotes, or a leading tilde, in a value for a slip."""
    texts = [*experiment.vars.values(), *experiment.env.values()]
    if has_name:
        texts.append(experiment.name)
    if not isinstance(experiment.run, str):
        texts += experiment.run
    codes = []
    if any(quote in text for text in texts for quote in "\u201c\u201d\u2033\u2036"):
        codes.append("SC1111")
    if any(text.startswith("~/") for text in texts):
        codes.append("SC2088")
    if not codes:
        return []
    return [f"# shellcheck disable={','.join(codes)} # These characters are meant as text."]
