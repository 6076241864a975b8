"""The program that answers one call from another machine's hpckit. `remote.ssh_host` is the other end.

The login shell starts first, and most of hpckit is imported while it reads the user's profile.
"""

import gc
import importlib
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

from hpckit.errors import INTERRUPTED, HpckitError, InputError, explain_os_error
from hpckit.remote import messages
from hpckit.remote.login_shell import LoginShell
from hpckit.remote.messages import Call, Channel, Message, Value
from hpckit.snapshot.sync_note import FileManifest
from hpckit.util import verbose
from hpckit.util.caller import LOCAL_CALLER, Caller
from hpckit.util.progress import Progress

_M = TypeVar("_M", bound=Message)


class RemoteCaller(Caller):
    def __init__(self, channel: Channel, call: Call) -> None:
        self.channel, self.call = channel, call
        self.host_name = call.host_name
        self.is_server = call.is_server
        self.is_rented = bool(call.rented_storage)
        self.defaults = call.defaults
        self.mirrors = call.mirrors
        self.secrets = call.secrets
        self.request_id = call.request_id
        self._inbox: queue.Queue[Message] = queue.Queue()
        self._project_lock = ExitStack()
        self._last_heard = time.monotonic()

    def read_dotenv_files(self, paths: Collection[str]) -> dict[str, str] | None:
        if self.is_rented:
            return None
        self.channel.send(messages.DotenvWanted(list(paths)))
        return self.receive(messages.DotenvFiles).contents

    def return_file(self, file: Path) -> None:
        if file.resolve().is_relative_to(self._copy.root):
            path = str(file.resolve().relative_to(self._copy.root))
            self._copy.mark_returned(path)
            self.channel.send(messages.ReturnedFile(path, file.read_bytes()))

    def release_project(self) -> None:
        self._project_lock.close()

    def note_runs(self, created: Mapping[str, float]) -> None:
        self.channel.send(messages.NewRuns(dict(created)))

    def await_launch(self) -> None:
        self.channel.send(messages.ReadyToLaunch())
        self.receive(messages.Answer)

    def listen(self) -> None:
        """A lost connection ends the work as Ctrl-C does, so that nothing is left running on a login node."""
        while not self.is_gone:
            message = self.channel.receive()
            self.is_gone = message is None
            self._last_heard = time.monotonic()
            if self.call.rented_storage:  # a rented machine shuts itself down if nobody calls it
                with suppress(OSError):
                    Path(self.call.rented_storage, "visited").touch()
            if message is None or isinstance(message, messages.Interrupt):
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            elif not isinstance(message, messages.Alive):
                self._inbox.put(message)

    def receive(self, expected: type[_M]) -> _M:
        """A sleeping laptop does not close its connection, and the project must not stay locked until TCP does."""
        while time.monotonic() - self._last_heard < 4 * messages.HEARTBEAT:
            if self._store.is_withdrawn(self.call.request_id):
                break
            with suppress(queue.Empty):
                message = self._inbox.get(timeout=1)
                assert isinstance(message, expected)
                return message
        self.is_gone = True
        raise KeyboardInterrupt

    def begin(self, ui: Progress) -> None:
        """Report on lost submits, update the copy of the project, and change into it."""
        from hpckit.remote.project_copy import ProjectCopy
        from hpckit.runs.store import Store
        from hpckit.spec.config import load_config
        from hpckit.spec.problems import Problems

        if self.call.rented_storage:
            os.environ["HPCKIT_STORAGE"] = self.call.rented_storage
        storage = load_config(Problems(), LOCAL_CALLER).storage
        self._store = Store(storage, self)
        self._copy = ProjectCopy(storage, self.call.project_key, self.call.project_name)
        files = self.receive(messages.Begin).files
        for request_id, fingerprint in self.call.lost_submits.items():
            self._report_lost_submit(request_id, fingerprint, ui)
        if files:
            self._receive_project(files, ui)
        os.chdir(next(filter(Path.is_dir, [self._copy.root / self.call.folder, self._copy.root, Path("/")])))
        os.environ["PWD"] = os.getcwd()

    def _report_lost_submit(self, request_id: str, fingerprint: str, ui: Progress) -> None:
        from hpckit.core.status import open_store
        from hpckit.core.submit import recover

        runs = recover.recover_submit(open_store(self), request_id, ui)
        subject = f"The submit to {self.host_name} that was cut off"
        if runs is None:
            outcome = f"{subject} may have queued a job: Slurm has not said yet."
        else:
            self.channel.send(messages.Recovered(request_id, {run.id: run.record["created"] for run in runs}))
            outcome = f"{subject} queued {', '.join(run.label for run in runs) or 'nothing'}."
        if runs != [] and fingerprint == self.call.fingerprint:
            then = "To queue another, run this again." if runs else "Try again later."
            raise InputError(f"{outcome}\nNothing more was submitted. {then}")
        ui.warn(outcome)

    def _receive_project(self, files: FileManifest, ui: Progress) -> None:
        from hpckit.core.status import open_store
        from hpckit.snapshot import git_copy
        from hpckit.util import locks

        store = open_store(self)
        store.create()
        waiting = "waiting for another command that uses this project"
        self._project_lock.enter_context(locks.exclusive(self._copy.lock, lambda: ui.status(waiting)))
        plan = self._copy.compare(files)
        if self.call.wants_new_files:
            plan.made_there = self._copy.made_here()
        plan.needs_git = bool(files["git"] and not git_copy.is_stored(store.root, files["git"]))
        self.channel.send(plan)
        announced = self.receive(messages.WillSend)
        if files["git"] and announced.git:
            git_copy.save(store.root, files["git"], announced.git)
        self._copy.expect(announced.paths, announced.pruned)
        sent = self.receive(messages.Sent)
        self._copy.received(sent.paths, sent.alike)


class RemoteProgress:
    """A `Progress` that forwards everything to the caller's."""

    def __init__(self, caller: RemoteCaller) -> None:
        self.caller: Caller = caller
        self.is_interactive = caller.call.is_interactive
        self._send, self._receive = caller.channel.send, caller.receive

    def step(self, label: str, text: str) -> None:
        if label == "code" and self.caller.is_rented:  # the caller has frozen the code, and has said so
            return
        self._send(messages.Step(label, text))

    def warn(self, text: str) -> None:
        self._send(messages.Warn(text))

    def status(self, text: str) -> None:
        self._send(messages.StatusLine(text))

    def output(self, line: str) -> None:
        self._send(messages.OutputLine(line))

    def confirm(self, question: str) -> bool:
        if self.caller.is_rented:  # everything was agreed to before the machine was rented
            return False
        self._send(messages.Question(question))
        return self._receive(messages.Answer).agrees


def _find_operation(call: Call) -> Callable[[Any, Progress], Any]:
    if not call.operation:
        from hpckit.agent.operations import OPERATIONS

        return next(operation for kind, operation in OPERATIONS.items() if kind.__name__ == call.request.type_name)
    module, name = call.operation
    operation: Callable[[Any, Progress], Any] = getattr(importlib.import_module(module), name)
    return operation


def _run_operation(caller: RemoteCaller, shell: LoginShell) -> None:
    call, channel, ui = caller.call, caller.channel, RemoteProgress(caller)
    threading.Thread(target=caller.listen, daemon=True).start()
    operation = _find_operation(call)
    request = call.request.decode(next(iter(get_type_hints(operation).values())))
    if not shell.adopt():
        ui.warn(f"Your profile on {call.host_name} hangs or ends the shell, so its settings are missing.")
    if call.is_verbose:  # only now, so that the secrets that the profile sets are hidden too
        verbose.hide(call.secrets.values())
        verbose.enable(lambda line: channel.send(messages.VerboseLine(line)))
    caller.begin(ui)
    reply = operation(request, ui)
    if not isinstance(reply, Iterator):
        channel.send(Value.of(reply))
        return
    for item in reply:
        channel.send(Value.of(item))


def _serve(shell: LoginShell) -> int:
    channel = Channel(open(os.dup(0), "rb"), open(os.dup(1), "wb"), messages.FromCaller)  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # no child process may read or write the channel
    os.dup2(2, 1)
    channel.outgoing.write(messages.GREETING)
    channel.outgoing.flush()
    call = channel.receive()
    if not isinstance(call, Call):
        return 1
    end = messages.End()
    try:
        _run_operation(RemoteCaller(channel, call), shell)
    except HpckitError as error:
        end = messages.End(error.exit_code, str(error))
    except OSError as error:
        end = messages.End(1, explain_os_error(error))
    except KeyboardInterrupt as interrupt:
        end = messages.End(INTERRUPTED, str(interrupt))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    channel.send(end)
    return end.exit_code


def _run_program(shell: LoginShell, argv: list[str], folder: str | None) -> None:
    from hpckit.backends.job_environment import job_environment

    shell.adopt()
    os.chdir(folder or ".")
    if not sys.stdout.isatty() and not folder:  # an SSH client skips the output of startup files only by whole lines
        os.write(1, b"\n")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvpe(argv[0], argv, job_environment({}))


def main() -> None:
    gc.set_threshold(100_000)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    shell = LoginShell()
    with suppress(OSError):
        os.utime(os.path.dirname(sys.prefix))  # a build that is not used for a long time is removed
    if sys.argv[1:]:
        _run_program(shell, *messages.from_word(sys.argv[1]))
    try:
        os._exit(_serve(shell))  # the listening thread is still reading, which would block a normal exit
    except Exception:
        import traceback

        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    main()
