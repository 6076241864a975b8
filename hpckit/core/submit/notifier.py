"""Finding where a run's notices go, and starting the process that sends them."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hpckit.backends.base import Plan
from hpckit.backends.request import JobRequest
from hpckit.backends.table import Feature
from hpckit.errors import HpckitError
from hpckit.extras import need_package
from hpckit.results.credentials import find_credentials
from hpckit.runs.notices import RECIPIENTS_VARIABLE, SECRETS_VARIABLE, Notices
from hpckit.runs.pipeline import own_steps
from hpckit.runs.run import Run
from hpckit.snapshot import dotenv_files
from hpckit.spec import load
from hpckit.spec.config import Config, load_config
from hpckit.spec.notify import HIDDEN, MAIL_ADDRESS, Notify
from hpckit.spec.problems import BadValue, Problems
from hpckit.spec.project import Source
from hpckit.spec.secret_rules import Place, is_secret
from hpckit.spec.secrets import optional_secrets
from hpckit.standalone.manifest import PROGRESS_NAME
from hpckit.util import processes, verbose
from hpckit.util.files import data_folder
from hpckit.util.progress import Progress

_SILENT_NOTIFIER = 900  # seconds without a heartbeat, after which a notifier has surely died


def with_recipients(plan: Plan, config: Config, problems: Problems, progress: Progress) -> Plan:
    """Return the plan with those whom the notifier tells. If Slurm can send the mail, the job asks it to."""
    request, features = plan.request, plan.backend.features
    notify = request.experiment.notify
    assert notify
    if Feature.SHARED_STORAGE not in features:
        progress.warn("`notify` does not work on a cloud, so no notice is sent. Use `hpckit wait`.")
        return plan._replace(request=request._replace(experiment=replace(request.experiment, notify=None)))
    recipients: list[str] = []
    with problems.at(request.where("notify")):
        recipients = _find_recipients(notify, request.source, request.step, config, progress)
        _check_urls([entry for entry in recipients if "://" in entry], progress)
    addresses = [entry for entry in recipients if "://" not in entry]
    if addresses and Feature.SLURM_COMMANDS in features:
        request = _with_slurm_mail(request, addresses)
        progress.warn(
            "Slurm sends the mail, so it has neither the answer of `why` nor the metric, and no mail reports a hang. "
            "For those, add a URL such as mailtos://... to `notify`."
        )
    elif addresses and not shutil.which("sendmail"):
        progress.warn("This machine has no sendmail, so no mail is sent. Use a URL such as mailtos://... instead.")
    else:
        addresses = []
    recipients = [entry for entry in recipients if entry not in addresses]
    if recipients and (obstacle := _obstacle()):
        progress.warn(f"{obstacle}, so notices may not be sent. Slurm's mail works: add a mail address to `notify`.")
    return plan._replace(request=request, recipients=recipients)


def _find_recipients(notify: Notify, source: Source, step: str | None, config: Config, progress: Progress) -> list[str]:
    recipients = [*notify.addresses, *notify.urls]
    if HIDDEN in notify.to:
        recipients += (urls := _urls_in_file(source, step, config))
        if not urls:
            progress.warn("The run's URL was not stored, and its file no longer has one, so it gets no notice.")
    defined = optional_secrets(notify.variables, source, config.caller)
    for name in notify.variables:
        if name not in defined:
            raise BadValue(f"{name} is not set. Export it, or add {name}=... to .env.")
        entries = re.split(r",?\s+", defined[name].strip())
        if not all("://" in entry or re.fullmatch(MAIL_ADDRESS, entry) for entry in entries):
            raise BadValue(f"{name} holds neither a URL such as ntfy://TOPIC nor a mail address.")
        recipients += entries
    verbose.hide(entry for entry in recipients if "://" in entry)
    return list(dict.fromkeys(recipients))


def _urls_in_file(source: Source, step: str | None, config: Config) -> list[str]:
    """A record has no URL, so a rerun takes those that the experiment has today."""
    problems = Problems()
    with suppress(HpckitError, BadValue):
        layers = load.default_layers(source, config.defaults, problems)
        if source.file:
            file = load.read_file(source.file, problems, config.defaults)
            layers = file.layers + (load.read_step(file.steps[step], source, problems) if step in file.steps else [])
        notify = next((layer["notify"].value for layer in reversed(layers) if "notify" in layer), None)
        return list(notify.urls) if notify else []
    return []


def _check_urls(urls: list[str], progress: Progress) -> None:
    if not urls:
        return
    need_package("apprise", "apprise", "`notify` with a URL", progress)
    import apprise

    for url in urls:
        if not apprise.Apprise().add(url):
            raise BadValue(
                "Apprise does not understand a URL under `notify`. It takes forms such as ntfy://TOPIC and "
                "slack://TOKEN. For your own server, write json://HOST/PATH or jsons://HOST/PATH."
            )


def _with_slurm_mail(request: JobRequest, addresses: list[str]) -> JobRequest:
    experiment, pipeline = request.experiment, request.pipeline
    assert experiment.notify
    notify = experiment.notify
    if pipeline and request.step != list(pipeline.steps)[-1]:  # Only the last step reports a good end.
        notify = notify._replace(on=("fail",) if {"end", "fail"}.intersection(notify.on) else ())
    with_requeues = bool(experiment.recover) and not (experiment.requeue or experiment.sweep or pipeline)
    mail = notify.slurm_options(addresses, with_requeues)
    return request._replace(experiment=replace(experiment, sbatch={**mail, **experiment.sbatch}))


def _obstacle() -> str | None:
    if "SLURM_JOB_ID" in os.environ:
        return "The process that sends notices ends together with the job from which you submit"
    with suppress(OSError):
        if re.search(r"(?m)^KillUserProcesses *= *(yes|true)", Path("/etc/systemd/logind.conf").read_text()):
            return "This machine ends your processes when you log out"
    return None


def start_notifier(run: Run, plans: list[Plan]) -> None:
    """`plans` are those of a pipeline's steps, or the run's own. A step that is resumed stands for its pipeline."""
    if run.pipeline_id:
        run = Run.load(run.dir.parent / run.pipeline_id, run.caller)
    recipients = {entry: plan.request.experiment.notify for plan in plans for entry in plan.recipients}
    secrets = sorted({value for plan in plans for value in _secret_values(plan)}, key=len, reverse=True)
    _start(run, {entry: notify.on for entry, notify in recipients.items() if notify}, secrets)


def _secret_values(plan: Plan) -> set[str]:
    """A notice quotes the log, where a program may print a key from `.env` or the shell that nobody has declared."""
    contents = dotenv_files.from_secrets(plan.secrets).values()
    dotenv = [entry for text in contents for entry in dotenv_files.entries(text).items()]
    found = find_credentials(plan.request.experiment, {}, os.environ.items(), dotenv, ())
    named = {value for name, value in found.entries if value and is_secret(name, value, Place.RECORD)}
    return {*plan.secrets.values(), *found.values, *named}


def restart_if_dead(run: Run, progress: Progress) -> None:
    """A login node may restart, or its administrators may end old processes."""
    notices = Notices(run)
    if run.sweep or not notices.heartbeat or time.time() - notices.heartbeat < _SILENT_NOTIFIER or notices.are_over:
        return
    config = load_config(Problems(), progress.caller)
    recipients: dict[str, tuple[str, ...]] = {}
    for part in own_steps(run) if run.is_pipeline else [run]:
        if notify := part.experiment.notify:
            try:
                found = _find_recipients(notify, part.source, part.step_name, config, progress)
            except BadValue as error:
                progress.warn(f"The process that sends the notices of {run.label} has ended, and {error}")
                return
            by_slurm = part.supports(Feature.SLURM_COMMANDS)
            recipients |= {entry: notify.on for entry in found if "://" in entry or not by_slurm}
    _start(run, recipients, None)


def _start(run: Run, recipients: dict[str, tuple[str, ...]], secrets: list[str] | None) -> None:
    """URLs and secrets go through the environment, because other users can read a command line.

    `secrets` is None if the values that the job got are not known any more.
    """
    if not recipients:
        return
    folders = [run.dir.parent / step_id for step_id in run.step_ids] or [run.dir]
    watched = [folder / name for folder in folders for name in (run.events_file.name, PROGRESS_NAME)]
    with suppress(OSError):  # The job is queued by now.
        (notices := Notices(run)).begin()
        processes.run(
            ["bash", data_folder("sbatch_templates") / "notifier.sh", sys.executable, notices.file, *watched],
            cwd="/",  # where no project's file can shadow a module
            env=os.environ | {RECIPIENTS_VARIABLE: json.dumps(recipients), SECRETS_VARIABLE: json.dumps(secrets)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
