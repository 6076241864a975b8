"""The steps of `hpckit debug` that run where the session's scheduler is."""

import os
from pathlib import Path
from typing import Any

import click

from hpckit import caller
from hpckit.api import debugging, steering, tracking
from hpckit.api.plans import Options
from hpckit.cli import output
from hpckit.cli.options import overrides
from hpckit.cli.terminal import Terminal
from hpckit.errors import InputError
from hpckit.runs.run import Run
from hpckit.spec.project import find_project


def find_session(name: str) -> dict[str, Any] | None:
    run = debugging.open_sessions(tracking.open_store(), Terminal()).get(name)
    return {"label": run.label, "is_this_project": run.source.project == find_project(Path.cwd())} if run else None


def open_session(file: Path | None, flags: dict[str, Any], public_key: str) -> dict[str, Any]:
    store, terminal, runs = tracking.open_store(), Terminal(flags["yes"]), list[Run]()
    if caller.current and os.getcwd() == "/":  # no project was sent
        os.chdir(Path.home())
    try:
        with debugging.only_one_starts(store, flags["name"], terminal):
            if found := debugging.open_sessions(store, terminal).get(flags["name"]):
                runs.append(found)
            else:
                options = Options(check=not flags["no_check"])
                debugging.start(file, overrides(flags), flags["idle"], options, runs, terminal)
                terminal.step("job", f"{runs[0].job_id}: {output.resources(runs[0].experiment) or 'the defaults'}")
        caller.release_project()
        caller.tell("queued", {runs[0].id: runs[0].record["created"]})
        debugging.admit(runs[0], public_key)
        return debugging.describe_session(runs[0], debugging.wait_until_ready(store, runs[0], terminal))
    except KeyboardInterrupt:
        is_dropped = caller.current and caller.current.is_gone  # the user may come back, and keep their turn
        if runs and not is_dropped and not (found and found.events().get("ready")):
            steering.cancel(store, runs, terminal)
            click.echo(f"\n{runs[0].label} is given up.", err=True)
        raise


def stop_session(name: str, as_json: bool) -> None:
    store, terminal = tracking.open_store(), Terminal()
    sessions = debugging.open_sessions(store, terminal)
    if not (run := sessions.get(name)):
        others = f" Name one with -n: {', '.join(sessions)}." if sessions else ""
        raise InputError(f"There is no debug session called {name}.{others}")
    output.print_runs([run], steering.cancel(store, [run], terminal), as_json)


def end_of_session(typed: str, was_cut_off: bool) -> str | None:
    store, terminal = tracking.open_store(), Terminal()
    return debugging.how_it_ended(store, tracking.find_runs(store, [typed])[0], was_cut_off, terminal)
