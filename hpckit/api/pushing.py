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

from hpckit import locks
from hpckit.api.describing import describe_code, push_state
from hpckit.errors import InputError, in_words
from hpckit.progress import Progress
from hpckit.results.bundle import Item, bundle, items_under
from hpckit.results.landing import INCOMPLETE_NAME
from hpckit.results.screening import Screen
from hpckit.runs.events import note
from hpckit.runs.run import Run, this_host
from hpckit.runs.status import Status
from hpckit.spec.experiment import Experiment
from hpckit.spec.outcomes import Results
from hpckit.spec.project import RECORD_NAME, Source, locate
from hpckit.spec.secrets import NO_TOKEN, hub_token, likely_secrets, optional_secrets, secret_names
from hpckit.spec.units import listed
from hpckit.spec.values import name_from


class Pushed(NamedTuple):
    id: str
    repo: str
    url: str
    files: int
    size: int
    left_out: list[str]  # as they hold a secret


def push_run(run: Run, status: Status, target: Results, progress: Progress) -> Pushed:
    if not status.finished:
        raise InputError(
            f"{run.label} is still {status.state}, and its files may change. First: hpckit wait {run.label}"
        )
    facts = {"id": run.id, "uuid": run.record["uuid"], "created": run.record["created"], "state": status.state}
    with locks.exclusive(
        locks.turn_file(run.storage, f"push {run.record['uuid']}"),
        lambda: progress.status("waiting for another push"),
    ):
        items = bundle(run)
        pushed = _push(
            facts, items, _card(run, status), run.source, run.experiment, target, run.storage / "cache", progress
        )
    with suppress(OSError):
        if target.push == (run.experiment.results or target).push:
            note(run.events_file, "pushed", target.push)
    return pushed._replace(id=run.label)


def push_folder(folder: Path, target: Results, progress: Progress) -> Pushed:
    """One that was pulled, or is a run's, keeps that run's identity."""
    folder = folder.resolve()
    if (folder / INCOMPLETE_NAME).exists():
        raise InputError(f"{folder} was not pulled to the end. Run that `hpckit results pull` again first.")
    facts: dict[str, Any] = {"id": name_from(folder.name), "created": folder.stat().st_mtime, "state": None}
    facts["uuid"] = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{this_host()}{folder}"))
    experiment = Experiment("", "")
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((folder / RECORD_NAME).read_bytes())
        facts |= {"uuid": record["uuid"], "created": record["created"], "state": (record["outcome"] or {}).get("state")}
        experiment = Experiment.from_json(record["experiment"])
    if not (items := items_under(folder, sorted(path for path in folder.iterdir() if path.name != ".gitignore"))):
        raise InputError(f"{folder} has no files to push.")
    return _push(facts, items, f"# {facts['id']}\n", locate(Path.cwd()), experiment, target, None, progress)


def push_what_is_due(runs: Sequence[Run], known: Mapping[str, Status], progress: Progress) -> None:
    """A failure changes nothing about the run, so it is only a warning."""
    for run in runs:
        if (target := run.experiment.results) and push_state(run, known[run.id]) == "due":
            try:
                progress.step("push", f"{run.label} is at {push_run(run, known[run.id], target, progress).url}")
            except Exception as error:  # the Hub's client has many kinds
                cause = in_words(error)
                progress.warn(
                    f"{run.label} is not pushed yet: {cause}\nThen: hpckit results push {shlex.quote(run.label)}"
                )


def _push(
    facts: Mapping[str, Any],
    items: Sequence[Item],
    card: str,
    source: Source,
    experiment: Experiment,
    target: Results,
    scratch: Path | None,
    progress: Progress,
) -> Pushed:
    declared = optional_secrets(names := secret_names(experiment), source)
    if missing := [name for name in names if name not in declared]:
        raise InputError(f"{missing[0]} is not set, so its value cannot be kept out of the upload. Export it.")
    if not (token := hub_token(source)):
        raise InputError(NO_TOKEN)
    from hpckit.results.repository import Repository

    repository = Repository(target.push, token)
    if (is_private := repository.open_for_upload(target.private)) != target.private:
        progress.warn(
            f"{target.push} exists already, and stays {'private' if is_private else 'public, for anybody to read'}."
        )
    if refused := [item.path for item in items if not repository.takes(item.path)]:
        progress.warn(f"Left out, as the Hub takes no such path: {listed(refused)}.")
        items = [item for item in items if repository.takes(item.path)]
    screen, clean, left_out = Screen(likely_secrets(source, {**declared, "HF_TOKEN": token}, experiment)), [], []
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        for number, item in enumerate(items):
            progress.status(f"looking for secrets in file {number + 1:,} of {len(items):,}")
            path = Path(item.source)
            digest = item.link or screen.digest(item.path, path)
            if not digest and (item.path.startswith("logs/") or os.path.basename(item.path).startswith("hpckit-")):
                screen.mask(path, path := Path(folder, str(number)))
                digest = screen.digest(item.path, path)
            if digest:
                clean.append(
                    item._replace(source=str(path), stamp=digest, size=0 if item.link else path.stat().st_size)
                )
            else:
                left_out.append(item.path)
        if left_out:
            progress.warn(f"Left out, for holding a secret: {listed(left_out)}.")
        entry = repository.upload(facts, clean, screen.mask_text(card), progress)
    return Pushed(facts["id"], target.push, repository.url(entry), len(clean), sum(i.size for i in clean), left_out)


def _card(run: Run, status: Status) -> str:
    from hpckit.results.metrics import latest

    experiment, code = run.experiment, run.record["code"]
    rows = {"state": status.state, "code": describe_code(code) if code else "not frozen", **experiment.vars}
    if experiment.metric and (value := latest(run, has_ended=True)) is not None:
        rows[experiment.metric.name] = f"{value:g}"
    command = experiment.run if isinstance(experiment.run, str) else shlex.join(experiment.run)
    lines = [*command.splitlines(), "", *(f"{name}: {text}" for name, text in rows.items())]
    # Indented, so that nothing in it is taken for Markdown.
    block = "\n".join(f"    {part}" for line in (run.id, "", *lines) for part in line.splitlines() or [""])
    legend = "`work/` has the outputs, and the `hpckit-` files the log, script, settings and metrics."
    return f"# Results of a run\n\n{block}\n\n{legend}\n"
