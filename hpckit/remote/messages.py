"""The messages of a call over SSH. Each is one line of JSON.

Both ends run the same build of hpckit, so these types can change freely.
"""

import base64
import json
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import UnionType
from typing import IO, Any, Union, get_args, get_origin

import msgspec

from hpckit.snapshot.sync_note import FileManifest

GREETING = b"hpckit-begins\n"  # everything before it was printed by the host's startup files
HEARTBEAT = 20  # seconds between two `Alive` messages


class Message(msgspec.Struct, tag=True):
    pass


class Value(Message):
    """An operation's request, its reply, or one of the items that it yields."""

    type_name: str
    content: Any

    @classmethod
    def of(cls, value: object) -> "Value":
        return cls(type(value).__name__, _to_json(value))

    def decode(self, annotation: Any) -> Any:
        """Raises ValueError if the content does not fit the annotation."""
        if get_origin(annotation) in (Union, UnionType):  # msgspec cannot tell two named tuples apart
            members = {member.__name__: member for member in get_args(annotation)}
            annotation = members.get(self.type_name, annotation)
        return _from_json(self.content, annotation)


# From the caller to the host.


class Call(Message, kw_only=True):
    operation: tuple[str, str] | None  # its module and name. None means the agent's operation for this request
    request: Value
    request_id: str
    fingerprint: str  # the same for two calls that ask for the same
    lost_submits: dict[str, str]  # the fingerprints of submits whose end was not heard, by request id
    host_name: str
    is_server: bool
    rented_storage: str | None
    defaults: list[Any]
    mirrors: dict[str, str]
    secrets: dict[str, str]
    project_key: str
    project_name: str
    folder: str  # in the project
    wants_new_files: bool
    is_interactive: bool
    is_verbose: bool


class Begin(Message):
    files: FileManifest | None  # None if the project is not uploaded


class WillSend(Message):
    paths: list[str]
    pruned: list[str]
    git: dict[str, bytes] = {}  # the files of the copy of its history


class Sent(Message):
    paths: list[str]
    alike: dict[str, list[int]]  # the files that are the same at both ends, with the sender's signatures


class Answer(Message):
    agrees: bool


class DotenvFiles(Message):
    contents: dict[str, str]


class Alive(Message):
    pass


class Interrupt(Message):
    pass


FromCaller = Call | Begin | WillSend | Sent | Answer | DotenvFiles | Alive | Interrupt


# From the host to the caller.


class Step(Message):
    label: str
    text: str


class Warn(Message):
    text: str


class StatusLine(Message):
    text: str


class OutputLine(Message):
    text: str


class VerboseLine(Message):
    text: str


class Question(Message):
    text: str


class DotenvWanted(Message):
    paths: list[str]


class ReadyToLaunch(Message):
    pass


class RemoteFile(msgspec.Struct):
    """A file in the host's copy of the project that is not as the caller sent it."""

    size: int
    digest: str | None
    original_changed: bool = True  # the caller's file has changed too since it was sent


class SyncPlan(Message):
    folder: str
    rsync: str | None
    to_send: list[str]
    doubtful: dict[str, RemoteFile]
    blocked: list[str]  # paths where the user has put a link or a file in the place of a folder
    left_over: list[str]  # data that the caller no longer offers
    made_there: dict[str, RemoteFile] = {}
    needs_git: bool = False


class ReturnedFile(Message):
    path: str
    content: bytes


class NewRuns(Message):
    created: dict[str, float]  # by run id


class Recovered(Message):
    """What a submit whose connection was lost has queued."""

    request_id: str
    created: dict[str, float]


class End(Message):
    exit_code: int = 0
    error: str = ""


FromHost = (
    Step
    | Warn
    | StatusLine
    | OutputLine
    | VerboseLine
    | Question
    | DotenvWanted
    | ReadyToLaunch
    | SyncPlan
    | ReturnedFile
    | NewRuns
    | Recovered
    | Value
    | End
)


class Channel:
    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes], expected: UnionType) -> None:
        self.incoming, self.outgoing = incoming, outgoing
        self._expected = expected
        self._lock = threading.RLock()

    def send(self, message: Message) -> None:
        """Never fails. A lost connection shows in `receive`, and must not stop work that only reports."""
        # msgspec's own encoder refuses file names that are not UTF-8, and turns NaN into null.
        line = json.dumps(_to_json(message)).encode()
        with self._lock, suppress(OSError, ValueError):
            self.outgoing.write(line + b"\n")
            self.outgoing.flush()

    def receive(self) -> Message | None:
        """Returns None once the other end is gone."""
        try:
            message: Message = _from_json(json.loads(self.incoming.readline()), self._expected)
        except (OSError, ValueError):
            return None
        return message


def _to_json(value: object) -> Any:
    return msgspec.to_builtins(value, enc_hook=_encode_other)


def _from_json(content: Any, annotation: Any) -> Any:
    try:
        return msgspec.convert(content, annotation, dec_hook=lambda kind, text: kind(text))  # which makes a Path
    except msgspec.ValidationError as error:
        raise ValueError(error) from None


def _encode_other(value: object) -> object:
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise NotImplementedError(f"A {type(value).__name__} cannot be sent to a host.")


def as_word(value: Any) -> str:
    """Encode a value for a command line, where no quoting suits every shell. Other users can read it there."""
    return base64.urlsafe_b64encode(json.dumps(value).encode()).decode()


def from_word(word: str) -> Any:
    return json.loads(base64.urlsafe_b64decode(word))
