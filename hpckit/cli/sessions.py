"""`hpckit debug` where the user sits. The functions at the end run where the session's scheduler is."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hpckit import caller
from hpckit.api import clusters, debugging, routing, tracking
from hpckit.cli import output, places
from hpckit.cli.options import overrides, typed_keys
from hpckit.cli.terminal import is_interactive
from hpckit.errors import HpckitError, InputError
from hpckit.hosts import aliases, keys, ssh_files
from hpckit.hosts.ssh import Connection, Unreachable
from hpckit.runs.run import Run
from hpckit.schedulers.environment import job_environment
from hpckit.spec.config import valid_config
from hpckit.spec.hosts import Host
from hpckit.spec.problems import Problems
from hpckit.spec.project import find_project
from hpckit.spec.units import describe_duration, parse_duration
from hpckit.spec.values import run_name
from hpckit.spec.yamltree import Node

if TYPE_CHECKING:
    from hpckit.api.parcels import Parcel

DEFAULT_NAME = "debug"


class Visitor:
    def __init__(self, flags: dict[str, Any]) -> None:
        self.flags, self.config, self.terminal = flags, valid_config(), output.Terminal(flags["yes"])
        problems = Problems()
        with problems.at("--name"):
            self.name = run_name(Node(flags["name"] or DEFAULT_NAME, ""))
        with problems.at("--idle"):
            self.idle = parse_duration(flags["idle"])
        problems.raise_if_any()
        host, self.parcel = places.pack(self.config, flags["cluster"], [flags["file"]] * bool(flags["file"]), flags)
        self.is_asking_for_more = bool(flags["file"] or flags["assignments"] or typed_keys(flags).keys() - {"name"})
        self._asked_host, is_told_where = host, flags["cluster"] or self.is_asking_for_more
        self._go_to(host if is_told_where else routing.host_of_session(self.config, self.name, host))

    def _go_to(self, host: Host | None) -> None:
        self.host, self.connection = host, Connection(host) if host else None

    def _ask(self, function: Callable[..., Any], parcel: "Parcel | None" = None, **arguments: Any) -> Any:
        if not self.host:
            return function(**arguments)
        errand = places.errand_for(self.config, self.host, self.flags, parcel)
        errand.on_edit = "keep"  # the session is where such edits are made
        errand.listeners["queued"] = lambda message: errand.memory.note(message.value)
        if arguments.get("file"):
            arguments["file"] = errand.path_there(arguments["file"])
        return errand.run(function, **arguments)

    def stop(self) -> None:
        self._ask(stop_session, name=self.name, as_json=self.flags["as_json"])
        aliases.remove_alias(self.connection, self.name)

    def open(self) -> None:
        flags = self.flags
        attaches = not (flags["detach"] or flags["code"] or flags["as_json"])
        if attaches and not is_interactive():
            raise InputError("There is no terminal to attach to. Add --detach, and use the session's SSH alias.")
        if flags["code"] and not shutil.which("code"):
            raise InputError(
                "There is no `code` on PATH. In VS Code, run \"Shell Command: Install 'code' command in PATH\"."
            )
        found = self._ask(find_session, name=self.name)
        if not found and self.host != self._asked_host:  # it ended unseen, and a new one goes to the usual place
            aliases.remove_alias(self.connection, self.name)
            self._go_to(self._asked_host)
        if found and self.is_asking_for_more:
            self.terminal.warn(f"{found['label']} is open already, and stays as it is. For another: -n NAME.")
        # Nothing is sent from a home, nor to a session in another project.
        sends = find_project(Path.cwd()) != Path.home().resolve() or flags["file"]
        session = self._ask(
            open_session,
            self.parcel if sends and (not found or found["is_this_project"]) else None,
            file=flags["file"],
            flags=flags | {"name": self.name, "idle": self.idle, "file": None},
            public_key=Path(f"{keys.session_key()}.pub").read_text().strip() if shutil.which("ssh-keygen") else "",
        )
        alias = self._alias(session)
        self._announce(session, alias)
        if flags["code"]:
            self._open_editor(session, alias)
        elif attaches:
            self._attach(session)

    def _alias(self, session: dict[str, Any]) -> str | None:
        self.terminal.status("trying its SSH alias")
        alias = aliases.write_alias(self.connection, self.name, session) if session["port"] else None
        self.is_included = bool(alias) and clusters.include_settings(self.terminal)
        if not alias:
            cause = "cannot be reached" if session["port"] else "did not start, or the node has none"
            self.terminal.warn(
                f"The session has no SSH alias, as its sshd {cause}. See: hpckit logs {session['run']['id']}"
            )
        return alias

    def _announce(self, session: dict[str, Any], alias: str | None) -> None:
        run, as_json = session["run"], self.flags["as_json"]
        if not session["has_tmux"]:
            self.terminal.warn(
                f"{run['node']} has no tmux, so this is a plain shell, and a dropped connection ends it."
            )
        self.terminal.clear()
        idle = f" It ends after {describe_duration(session['idle'])} idle." if session["idle"] else ""
        click.echo(f"{run['id']}  job {run['job_ids'][-1]} on {run['node']}.{idle}", err=as_json)
        if as_json:
            output.print_json(run | {"ssh_alias": alias})
        elif self.flags["detach"] or self.flags["code"]:
            ssh = f"ssh {alias}" if self.is_included else f"ssh -F {ssh_files.connect_file('yes')} {alias}"
            click.echo(f"Enter it: {self._command()}" + (f", or: {ssh}" if alias else ""))

    def _open_editor(self, session: dict[str, Any], alias: str | None) -> None:
        if not (alias and self.is_included):
            raise HpckitError(
                f"VS Code needs the session's SSH alias. To give the session up: {self._command()} --stop"
            )
        editor = ["code", "--new-window", "--remote", f"ssh-remote+{alias}", f"{session['run']['workdir']}/"]
        if subprocess.call(editor, stdout=sys.stderr):
            raise HpckitError(f"VS Code did not start. With its Remote-SSH extension, connect to {alias}.")

    def _attach(self, session: dict[str, Any]) -> None:
        label = session["run"]["id"]
        try:
            if self.connection:
                from hpckit.cli.remote import open_shell

                open_shell(self.connection, session["enter"], None)
            else:
                subprocess.call(session["enter"], env=job_environment({}))
        except Unreachable:
            raise HpckitError(
                f"The connection was lost, and {label} goes on. Attach again: {self._command()}"
            ) from None
        except click.exceptions.Exit:  # as it does when the job ends under it
            pass
        if ending := self._ask(end_of_session, typed=label):
            aliases.remove_alias(self.connection, self.name)
            click.echo(f"{label} {ending}, and its allocation is released.", err=True)
        else:
            click.echo(
                f"{label} goes on. Attach again: {self._command()}, or end it: {self._command()} --stop", err=True
            )

    def _command(self) -> str:
        words = ["hpckit", "debug", *(["-n", self.name] if self.name != DEFAULT_NAME else [])]
        return shlex.join(words + (["--cluster", self.flags["cluster"]] if self.flags["cluster"] else []))


def find_session(name: str) -> dict[str, Any] | None:
    run = debugging.open_sessions(tracking.open_store(), output.Terminal()).get(name)
    return {"label": run.label, "is_this_project": run.source.project == find_project(Path.cwd())} if run else None


def open_session(file: Path | None, flags: dict[str, Any], public_key: str) -> dict[str, Any]:
    store, terminal, runs = tracking.open_store(), output.Terminal(flags["yes"]), list[Run]()
    if caller.current and os.getcwd() == "/":  # no project was sent
        os.chdir(Path.home())
    try:
        with debugging.only_one_starts(store, flags["name"], terminal):
            if found := debugging.open_sessions(store, terminal).get(flags["name"]):
                runs.append(found)
            else:
                debugging.start(file, overrides(flags), flags["idle"], not flags["no_check"], runs, terminal)
                terminal.step("job", f"{runs[0].job_id}: {output.resources(runs[0].experiment) or 'the defaults'}")
        caller.release_project()
        caller.tell("queued", {runs[0].id: runs[0].record["created"]})
        debugging.admit(runs[0], public_key)
        return debugging.describe_session(runs[0], debugging.wait_until_ready(store, runs[0], terminal))
    except KeyboardInterrupt:
        is_dropped = caller.current and caller.current.is_gone  # the user may come back, and keep their turn
        if runs and not is_dropped and not (found and found.events().get("ready")):
            tracking.cancel(store, runs, terminal)
            click.echo(f"\n{runs[0].label} is given up.", err=True)
        raise


def stop_session(name: str, as_json: bool) -> None:
    store, terminal = tracking.open_store(), output.Terminal()
    sessions = debugging.open_sessions(store, terminal)
    if not (run := sessions.get(name)):
        others = f" Name one with -n: {', '.join(sessions)}." if sessions else ""
        raise InputError(f"There is no debug session called {name}.{others}")
    output.print_runs([run], tracking.cancel(store, [run], terminal), as_json)


def end_of_session(typed: str) -> str | None:
    store, terminal = tracking.open_store(), output.Terminal()
    return debugging.how_it_ended(store, tracking.find_runs(store, [typed])[0], terminal)
