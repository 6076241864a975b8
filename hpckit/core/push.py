"""Pushing results to the Hub: on request, or afterwards for a job that had no internet."""

import json
import os
import shlex
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from hpckit.core.run_info import describe_code, push_state
from hpckit.errors import InputError, in_words
from hpckit.results.archives import Unreadable
from hpckit.results.credentials import Credentials, find_credentials
from hpckit.results.files import (
    ResultFile,
    ResultList,
    describe_left_out,
    describe_read_error,
    list_files_under,
    list_result_files,
)
from hpckit.results.pull_folder import INCOMPLETE_NAME
from hpckit.results.secret_scan import SecretScanner
from hpckit.runs.events import note
from hpckit.runs.kinds import STEPS_NAME
from hpckit.runs.pipeline import all_steps
from hpckit.runs.run import Run, this_host
from hpckit.runs.status import Status
from hpckit.snapshot.outputs import load_manifest
from hpckit.spec.dotenv import dotenv_entries
from hpckit.spec.experiment import Experiment
from hpckit.spec.outcomes import Results
from hpckit.spec.project import RECORD_NAME, Source, locate
from hpckit.spec.secrets import NO_TOKEN, hub_token, optional_secrets, secret_names
from hpckit.spec.values import name_from
from hpckit.util import locks
from hpckit.util.caller import Caller
from hpckit.util.progress import Progress

Entries = Sequence[tuple[str, str]]  # names and values


class Pushed(NamedTuple):
    id: str
    repo: str
    url: str
    files: int
    size: int
    left_out: dict[str, str]  # the reason for each path

    def describe_omissions(self) -> str:
        return f"The push of {self.id} is incomplete. It lacks:\n{describe_left_out(self.left_out)}"


def push_run(run: Run, status: Status, target: Results, progress: Progress, callers_dotenv: Entries = ()) -> Pushed:
    """The run counts as pushed only if nothing is left out."""
    if not status.finished:
        raise InputError(
            f"{run.label} is still {status.state}, and its files may change. First: hpckit wait {run.label}"
        )
    facts = {"id": run.id, "uuid": run.record["uuid"], "created": run.record["created"], "state": status.state}
    with locks.exclusive(
        locks.turn_file(run.storage, f"push {run.record['uuid']}"),
        lambda: progress.status("waiting for another push"),
    ):
        parts = [run, *all_steps(run)]
        files: list[Path] = []
        names: list[str] = []
        for part in parts:
            manifest = load_manifest(part)
            for path, entries in (manifest.dotenv if manifest else {}).items():
                files += [part.tree / path, part.source.project / path]
                names += entries
        dotenv = [*callers_dotenv, *dotenv_entries([run.source.folder, run.source.project], files)]
        experiments = [part.experiment for part in parts]
        token, credentials = _credentials(run.source, experiments, dotenv, names, progress.caller)
        card, scratch = _card(run, status), run.storage / "cache"
        pushed = _push(
            facts, list_result_files(run), card, target, token, SecretScanner(credentials), scratch, progress
        )
    with suppress(OSError):
        if target.push == (run.experiment.results or target).push:
            note(run.events_file, "pushed-in-part" if pushed.left_out else "pushed", target.push)
    return pushed._replace(id=run.label)


def push_folder(folder: Path, target: Results, progress: Progress) -> Pushed:
    """A run's own folder, or one that was pulled, is pushed under that run's identity."""
    folder = folder.resolve()
    if (folder / INCOMPLETE_NAME).exists():
        raise InputError(
            f"{folder} was not pulled completely. Pull it again, or remove its {INCOMPLETE_NAME} to push it as it is."
        )
    facts: dict[str, Any] = {"id": name_from(folder.name), "created": folder.stat().st_mtime, "state": None}
    facts["uuid"] = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{this_host()}{folder}"))
    experiments = [Experiment("", "")]
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((folder / RECORD_NAME).read_bytes())
        facts |= {"uuid": record["uuid"], "created": record["created"], "state": (record["outcome"] or {}).get("state")}
        experiments = [Experiment.from_json(record["experiment"])]
        for file in folder.glob(f"{STEPS_NAME}/*/{RECORD_NAME}"):
            experiments.append(Experiment.from_json(json.loads(file.read_bytes())["experiment"]))
    results = list_files_under(folder, sorted(path for path in folder.iterdir() if path.name != ".gitignore"))
    if not results.items:
        raise InputError(f"{folder} has no files to push.")
    source = locate(Path.cwd())
    token, credentials = _credentials(
        source, experiments, list(dotenv_entries([source.folder, source.project])), (), progress.caller
    )
    return _push(facts, results, f"# {facts['id']}\n", target, token, SecretScanner(credentials), None, progress)


def push_what_is_due(runs: Sequence[Run], known: Mapping[str, Status], progress: Progress) -> None:
    """A failure changes nothing about the run, so it is only a warning."""
    for run in runs:
        target = run.experiment.results
        # Another push would leave out the same files, unless the user has done something about them.
        if not target or push_state(run, known[run.id]) != "due" or run.events().get("pushed-in-part"):
            continue
        again = f"Then: hpckit results push {shlex.quote(run.label)}"
        try:
            pushed = push_run(run, known[run.id], target, progress)
        except Exception as error:  # the Hub's client has many kinds
            progress.warn(f"{run.label} is not pushed yet: {in_words(error)}\n{again}")
            continue
        if pushed.left_out:
            progress.warn(f"{pushed.describe_omissions()}\nFix or remove those files. {again}")
        else:
            progress.step("push", f"{run.label} is at {pushed.url}")


def _credentials(
    source: Source, experiments: Sequence[Experiment], dotenv: Entries, dotenv_names: Sequence[str], caller: Caller
) -> tuple[str, Credentials]:
    """Return the Hub's token, and the values to keep out of the upload."""
    names = [name for experiment in experiments for name in secret_names(experiment)]
    used = optional_secrets(names, source, caller)
    if missing := [name for name in names if name not in used]:
        raise InputError(f"{missing[0]} is not set, so its value cannot be kept out of the upload. Export it.")
    if not (token := hub_token(source, caller)):
        raise InputError(NO_TOKEN)
    environment = [*os.environ.items(), *caller.secrets.items()]
    credentials = Credentials(set(), set())
    for experiment in experiments:
        found = find_credentials(experiment, used | {"HF_TOKEN": token}, environment, dotenv, dotenv_names)
        credentials.values.update(found.values)
        credentials.entries.update(found.entries)
    return token, credentials


def _push(
    facts: Mapping[str, Any],
    results: ResultList,
    card: str,
    target: Results,
    token: str,
    scanner: SecretScanner,
    scratch: Path | None,
    progress: Progress,
) -> Pushed:
    from hpckit.results.repository import Repository

    repository = Repository(target.push, token, progress)
    if repository.open_for_upload(target.private) and not target.private:
        progress.warn(f"{target.push} exists already, and stays private.")
    clean, left_out = [], dict(results.left_out)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        for number, item in enumerate(results.items):
            progress.status(f"looking for secrets in file {number + 1:,} of {len(results.items):,}")
            try:
                if not repository.takes(item.path):
                    left_out[item.path] = "the Hub takes no such path"
                elif scanned := _scanned(item, scanner, Path(folder, str(number))):
                    clean.append(scanned)
                else:
                    left_out[item.path] = "it holds a secret"
            except Unreadable as error:
                left_out[item.path] = f"it cannot be searched for secrets, as {error}. Pack it with gzip or zip"
            except (FileNotFoundError, PermissionError) as error:
                left_out[item.path] = describe_read_error(error)
        left_out = {path: scanner.mask_text(reason) for path, reason in left_out.items()}  # it may quote a link
        entry = repository.upload(facts, ResultList(clean, left_out), scanner.mask_text(card), progress)
    return Pushed(facts["id"], target.push, repository.url(entry), len(clean), sum(i.size for i in clean), left_out)


def _scanned(item: ResultFile, scanner: SecretScanner, masked_copy: Path) -> ResultFile | None:
    """Return None if the file holds a secret. Logs and hpckit's own files are masked instead."""
    if item.link:
        return item
    digest = scanner.digest(item.path, path := Path(item.source))
    if not digest and (item.path.startswith("logs/") or os.path.basename(item.path).startswith("hpckit-")):
        scanner.mask(path, masked_copy)
        digest = scanner.digest(item.path, path := masked_copy)
    return item._replace(source=str(path), stamp=digest, size=path.stat().st_size) if digest else None


def _card(run: Run, status: Status) -> str:
    from hpckit.metrics.reader import score_of

    experiment, code = run.experiment, run.record["code"]
    rows = {"state": status.state, "code": describe_code(code) if code else "not frozen", **experiment.vars}
    if experiment.metric and (score := score_of(run, has_ended=True)):
        rows[experiment.metric.name] = f"{score.value:g}"
    command = experiment.run if isinstance(experiment.run, str) else shlex.join(experiment.run)
    lines = [*command.splitlines(), "", *(f"{name}: {text}" for name, text in rows.items())]
    # Indented, so that nothing in it is taken for Markdown.
    block = "\n".join(f"    {part}" for line in (run.id, "", *lines) for part in line.splitlines() or [""])
    legend = "`work/` has the outputs, and the `hpckit-` files the log, script, settings and metrics."
    return f"# Results of a run\n\n{block}\n\n{legend}\n"
