"""What the builder of an environment needs to know about a request and its project."""

import os
from contextlib import suppress
from pathlib import Path
from subprocess import CalledProcessError

from hpckit.backends.request import JobRequest
from hpckit.environments.builder import DEFAULT_CUDA, BuildCommand, BuildOptions
from hpckit.slurm.request import read_request
from hpckit.snapshot import git_copy
from hpckit.snapshot.git import run_git
from hpckit.snapshot.inputs import Roles, find_roles
from hpckit.snapshot.listing import Listing
from hpckit.spec.config import Config
from hpckit.spec.experiment import VARIABLE, Experiment
from hpckit.spec.problems import Problems
from hpckit.spec.project import Source
from hpckit.standalone.git_folders import make_git_folders
from hpckit.util.progress import Progress


def build_options(request: JobRequest, config: Config, progress: Progress, git: str | None = None) -> BuildOptions:
    """`git` is the id of a run's copy of its history, if the request's project is that run's frozen code."""
    experiment, site = request.experiment, request.site
    asks_for_gpus = experiment.gpu_count or read_request(experiment.sbatch).total_gpus
    cuda = (site.cuda or DEFAULT_CUDA) if asks_for_gpus else None
    project = _ProjectFiles(request, config.storage, git, progress)
    return BuildOptions(config, site.modules_for(experiment), cuda, site, progress, project, _command(experiment))


def _expanded_variables(experiment: Experiment) -> dict[str, str]:
    """The vars and `env`, with the values that a job would give them if it ran in this shell."""

    def expand(text: str, outer: tuple[str, ...]) -> str:
        return VARIABLE.sub(lambda match: value_of(match[1] or match[2], outer), text)

    def value_of(name: str, outer: tuple[str, ...] = ()) -> str:
        if name in experiment.env and name not in outer:
            return expand(experiment.env[name], (*outer, name))
        return experiment.vars.get(name, os.environ.get(name, ""))

    return {name: value_of(name) for name in (*experiment.vars, *experiment.env)}


def cache_variables(experiment: Experiment) -> dict[str, str]:
    """The entries of `env` that say where models go.

    One with a variable that only a job has, or with a relative path, names a folder of the job's own. Nothing can be
    downloaded into that before the job starts.
    """
    known = {*os.environ, *experiment.vars, *experiment.env} - {"PWD", "TMPDIR"}
    found = {}
    for name, value in _expanded_variables(experiment).items():
        needed = {match[1] or match[2] for match in VARIABLE.finditer(experiment.env.get(name, ""))}
        if name.startswith(("HF_", "HUGGINGFACE_")) and value.startswith(("/", "~/")) and needed <= known:
            found[name] = os.path.expanduser(value)
    return found


def _command(experiment: Experiment) -> BuildCommand | None:
    if not experiment.build:
        return None
    named = experiment.variables_in("build") - {"PATH", "LD_LIBRARY_PATH", "PYTHONPATH"}  # The env extends these.
    variables = {name: value for name, value in _expanded_variables(experiment).items() if name in named}
    return BuildCommand(experiment.build, variables, experiment.where("build", "file") or "build")


class _ProjectFiles:
    """The project is listed only if the environment takes something from it."""

    def __init__(self, request: JobRequest, storage: Path, git: str | None, progress: Progress) -> None:
        self.root, self.folder = request.source.project, request.source.folder
        self._request, self._storage, self._git, self._progress = request, storage, git, progress
        self._listings: dict[Path, Listing] = {}

    def list_files(self, top: Path) -> list[str]:
        listing = self._listing(top)
        inner_links = [path for path, target in listing.links.items() if not os.path.isabs(target)]
        return [*listing.files, *listing.stored, *inner_links]

    def add_git(self, copy: Path) -> None:
        copy_id = self._git or git_copy.GitCopy(self._listing(self.root)).store(self._storage, self._progress)
        if copy_id and git_copy.is_stored(self._storage, copy_id):
            make_git_folders(str(git_copy.stored_folder(self._storage, copy_id)), str(copy), [])
            # From now on, git need not read the edited files, which would make them look like inputs of the build.
            for prefix in git_copy.descriptions(self._storage, copy_id):
                with suppress(CalledProcessError, OSError):
                    run_git(copy / prefix, "add", "--update")

    def tags(self) -> list[str]:
        checkout = self._listing(self.root).checkout
        return checkout.repository.tags if checkout and checkout.repository else []

    def _listing(self, top: Path) -> Listing:
        if top not in self._listings:
            source, roles = Source(top, top), Roles()
            if top == self.root:
                source = self._request.source
                named = find_roles(self._request.experiment, source, Problems())
                data = {path for path in named.data_folders if not (top / path / "__init__.py").exists()}
                roles = Roles(outputs=named.outputs | named.inputs | data)
            self._listings[top] = Listing(source, roles, self._storage, follows_links=False)
        return self._listings[top]
