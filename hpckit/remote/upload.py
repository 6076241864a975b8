"""What a command on a host needs from this machine: the project's files, and secrets."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from hpckit.environments.registry import environment_for
from hpckit.errors import InputError
from hpckit.spec.config import PROJECT_FILE_NAME
from hpckit.spec.env_files import LOCK_ENDING, PINS_NAME
from hpckit.spec.experiment import Experiment
from hpckit.spec.project import Source
from hpckit.spec.secrets import HUB_TOKENS, hub_token, optional_secrets
from hpckit.util.caller import LOCAL_CALLER

if TYPE_CHECKING:
    from hpckit.remote.file_list import FileList


class OnEdit(Enum):
    """What to do with code that was edited on the host."""

    REFUSE = auto()  # if it was edited here too. Otherwise it is kept
    KEEP = auto()
    REPLACE = auto()
    PULL = auto()


class Policy(NamedTuple):
    on_edit: OnEdit = OnEdit.REFUSE
    prunes: bool = False  # delete the data that was deleted here
    is_agreed: bool = False  # do not ask, however much there is to send


class UploadRequest(NamedTuple):
    experiments: Sequence[tuple[Experiment, Source]]
    files: Sequence[Path] = ()  # that were named, whether or not they could be read
    skip_data: bool = False
    needs_tokens: bool = False
    policy: Policy = Policy()

    @property
    def project(self) -> Path:
        first, *others = dict.fromkeys(source.project for _, source in self.experiments)
        if others:
            raise InputError(
                f"{first} and {others[0]} are two projects, and one is sent at a time. Submit them separately."
            )
        return first

    def secrets(self) -> dict[str, str]:
        """Return the secrets for one of the user's own hosts. A secret that is missing here may be set there."""
        found: dict[str, str] = {}
        for experiment, source in self.experiments:
            tokens = HUB_TOKENS if experiment.repos or self.needs_tokens else ()
            urls = experiment.notify.variables if experiment.notify else ()
            found |= optional_secrets([*experiment.secrets, *tokens, *urls], source, LOCAL_CALLER)
            if experiment.results:
                found |= optional_secrets(["HF_REPO"], source, LOCAL_CALLER)
                if token := hub_token(source, LOCAL_CALLER):
                    found["HF_TOKEN"] = token
        return found

    def list_files(self, storage: Path) -> "FileList":
        from hpckit.remote.file_list import FileList

        if self.project == Path.home().resolve() or self.project == Path("/"):
            raise InputError(
                f"This would send all of {self.project} to the host. Move the project into its own folder."
            )
        files = FileList(self.project)
        for experiment, source in self.experiments:
            files.add(experiment, source, storage, self.skip_data)
            files.add_files(Path(os.path.normpath(file)) for file in _own_files(experiment, source))
        files.add_files(file.parent.resolve() / file.name for file in self.files)
        return files


def may_be_returned(path: str) -> bool:
    return path == PINS_NAME or path.endswith(LOCK_ENDING)


def _own_files(experiment: Experiment, source: Source) -> Iterator[Path]:
    yield from (source.project / name for name in (PROJECT_FILE_NAME, PINS_NAME))
    for place in experiment.origins.values():  # such as base.yaml:3
        with suppress(OSError):
            yield Path(place.rpartition(":")[0] or place).resolve()
    yield from environment_for(experiment).project_files(source.folder)
