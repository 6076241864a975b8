"""Checking what a new run's job would see of the project, and freezing that."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

from hpckit.backends.base import Plan
from hpckit.backends.job_environment import job_environment
from hpckit.backends.request import JobRequest, SubmitOptions
from hpckit.checks import live_code, programs
from hpckit.core.run_info import describe_code
from hpckit.runs.dependency import Dependency
from hpckit.runs.record import Inherited
from hpckit.runs.store import Store
from hpckit.snapshot import dotenv_files, variables
from hpckit.snapshot.inputs import Roles, find_roles
from hpckit.snapshot.listing import MAX_STORED_BYTES, Listing
from hpckit.snapshot.live_writes import written_by_commands
from hpckit.snapshot.missing_content import missing_content
from hpckit.snapshot.project import Project, live_states
from hpckit.spec.experiment import VARIABLE, Experiment
from hpckit.spec.problems import Problems, did_you_mean
from hpckit.spec.project import Source
from hpckit.spec.secret_rules import has_secret_name
from hpckit.spec.units import describe_bytes, listed
from hpckit.standalone.manifest import CODE_SUFFIXES, Manifest, is_under
from hpckit.util.caller import Caller
from hpckit.util.files import write_atomically
from hpckit.util.progress import Progress

READS_DOTENV = r"dotenv|(?<![\w)\]])\.env\b|BaseSettings|\b(decouple|environs)\b"


def read_project(
    request: JobRequest,
    store: Store,
    listings: dict[str, Listing],
    problems: Problems | None,
    built: Path | None = None,
) -> Project:
    """`listings` has what other jobs of this submit have read. `problems` is None if `prepare` has not run yet.

    `built` has the files that the build of the job's env has made in the project.
    """
    roles = find_roles(request.experiment, request.source, Problems() if problems is None else problems)
    if problems is not None:
        problems.raise_if_any()
    if request.experiment.prepare and problems is not None:
        from hpckit.core.submit.prepare_command import read_stamp

        roles.prepared = set(read_stamp(request).made)
    for dependency in _unfinished(request.dependencies):
        _share_data_with(dependency, roles, request.source)
    key = repr([request.source.project, request.source.folder, built, *map(sorted, vars(roles).values())])
    if key not in listings:
        listings[key] = Listing(request.source, roles, store.root)
        if built:
            listings[key].link_built_files(built)
    return Project(request.experiment, request.source, listings[key])


def _unfinished(dependencies: Sequence[Dependency]) -> list[Dependency]:
    """In a pipeline, these include the steps that those wait for in turn."""
    found: dict[str, Dependency] = {}
    waiting = list(dependencies)
    while waiting:
        dependency = waiting.pop()
        if dependency.id not in found and not (dependency.run and dependency.run.outcome):
            found[dependency.id] = dependency
            waiting += dependency.earlier
    return list(found.values())


def _written_in_project(dependency: Dependency, source: Source) -> list[str] | None:
    """Return the paths of the project that an unfinished run may write to. An sbatch script may write to any."""
    from hpckit.snapshot.outputs import load_manifest

    run = dependency.run
    if not run:
        return list(find_roles(dependency.experiment, source, Problems()).inputs)
    if run.source.project != source.project:
        return []
    if not (manifest := load_manifest(run)):
        return None
    return list(manifest.links) if run.has_no_manifest else manifest.inputs


def _share_data_with(dependency: Dependency, roles: Roles, source: Source) -> None:
    """Data that an earlier run is yet to write into the project cannot be stored now, so it is read live."""
    written = _written_in_project(dependency, source)
    for path in list(roles.data_folders) if written is None else written:
        if is_under(path, list(roles.data_folders)) and os.path.exists(source.project / path):
            roles.inputs.add(path)
            roles.data_folders.discard(path)


def takes_outputs(dependencies: Sequence[Dependency]) -> bool:
    """An sbatch script and a debug session work in the project, so they have no outputs of their own to pass on."""
    return any(not dependency.run or dependency.run.code_dir for dependency in dependencies)


def expect_outputs(manifest: Manifest, project: Project, dependencies: Sequence[Dependency]) -> None:
    """Keep the job from starting if it would miss what the earlier runs write, or would read an older copy of it."""
    if manifest.is_checked and takes_outputs(dependencies):
        manifest.expected = sorted({*project.ignored.read, *project.ignored.checkpoints})
    for dependency in _unfinished(dependencies):
        written = _written_in_project(dependency, project.source)
        copied = chain(manifest.frozen, manifest.stored)
        if written is None:
            data = (path for path in copied if not path.endswith(CODE_SUFFIXES))
            at_risk = [path for path in data if os.path.basename(path) in project.program.text]
        else:
            at_risk = [path for path in copied if is_under(path, written)] if written else []
        manifest.live |= live_states(project.source.project, at_risk)


def check_project(project: Project, problems: Problems, is_prepared: bool, takes_outputs: bool) -> None:
    """If not `is_prepared`, `prepare` has not run yet, and it may create files that are missing now.

    If the job `takes_outputs` of other runs, those may supply what git ignores. The job checks that when it starts.
    """
    experiment, source, listing = project.experiment, project.source, project.listing
    where = experiment.where("run")

    def as_typed(path: str) -> str:
        return os.path.relpath(source.project / path, source.folder)

    script = programs.first_script(experiment)
    path = script and os.path.relpath(source.folder / script.name, source.project)
    is_left_out = path and not listing.has(path) and not (takes_outputs and not (source.project / path).exists())
    if is_prepared and script and path and is_left_out:
        fix = "Use its full path" if path.startswith("../") else "Take it out of .gitignore and `outputs`"
        problems.add(where, f"{script.name} is left out of the frozen code. {fix}.")
    elif is_prepared and not takes_outputs and (read := [as_typed(path) for path in project.ignored.read]):
        subject = f"{listed(read, 10)}, which {'are' if read[1:] else 'is'} ignored by git"
        problems.add(
            where,
            f"the program reads {subject}, so the job would not get {'them' if read[1:] else 'it'}. "
            f"If the job needs {'one' if read[1:] else 'it'}, list it in the experiment file, as in "
            f"`inputs: [{read[0]}]`. If the job is to start without it, list it under `outputs`.",
        )
    for typed in project.ignored.outside:
        problems.add(where, f"the program reads {typed}, which is outside the project. Have it use the full path.")
    if not takes_outputs and (checkpoints := [as_typed(path) for path in project.ignored.checkpoints]):
        problems.add(
            where,
            f"the program reads and writes {listed(checkpoints)}, so the job would continue a run made by hand. "
            f"To start over, add `outputs: [{checkpoints[0]}]`. To start from that file, have the program "
            "save to another path.",
        )
    for path, size in listing.oversized.items():
        if os.access(source.project / path, os.W_OK):
            problems.add(
                where,
                f"{as_typed(path)} ({describe_bytes(size)}) does not fit into the {describe_bytes(MAX_STORED_BYTES)} "
                "that are stored for a run, and a job could overwrite it through a link. "
                "List it under `inputs` if the job reads it, or else under `outputs`.",
            )
    for path in written_by_commands(project.program, listing.live):
        problems.add(
            where,
            f"a command writes to {as_typed(path)}. That data is too large to store, so the job would change your "
            "own file. List it under `inputs` if that is what you want, or else under `outputs`.",
        )
    for refusal in dict.fromkeys(live_code.refusals(experiment, source, listing, project.program)):
        problems.add(where, refusal)
    for name, guess in _unread_swept_names(project).items():
        if guess:
            problems.add(
                experiment.where(f"vars.{name}"),
                f"nothing reads {name}, so its trials would all be the same. Did you mean {guess}? "
                f"If {name} is right, declare it under `vars`.",
            )


def _unread_swept_names(project: Project) -> dict[str, str | None]:
    """Return the swept names that nothing reads, each with the name that was probably meant.

    A name that the user has declared under `vars` gets no such guess.
    """
    experiment = project.experiment
    if not experiment.sweep or experiment.args:
        return {}
    text = "\n".join([project.program.text, *experiment.env.values()])
    read, unread = project.program.variable_names(), {}
    for name in experiment.sweep.names:
        is_read = name in read or re.search(rf"""[$'"{{]{name}\b""", text)
        if is_read or name.startswith("HPCKIT_") or variables.LIBRARY_SETTINGS.fullmatch(name):
            continue
        is_declared = experiment.where(f"vars.{name}") not in (experiment.where("sweep"), "--sweep")
        others = sorted({*experiment.vars, *read}.difference(experiment.sweep.names))
        unread[name] = None if is_declared else did_you_mean(name, others)
    return unread


def freeze(
    plan: Plan, project: Project, secrets: Mapping[str, str], options: SubmitOptions, progress: Progress
) -> Plan:
    manifest = project.freeze(plan.store, secrets, options.dry_run, progress)
    manifest.is_checked = options.check
    if project.experiment.prepare:
        from hpckit.core.submit.prepare_command import variables_used

        manifest.prepare_variables = variables_used(plan.request)
    code = project.summary(manifest)
    facts = [f"{describe_code(code)}, {'to be frozen' if options.dry_run else 'frozen'}"]
    if manifest.stored:
        facts.append(f"{describe_bytes(code['stored'])} of data, {'to be stored' if options.dry_run else 'stored'}")
    if live := [*manifest.inputs, *manifest.live_links]:
        facts.append(f"read live: {listed(live)}")
    progress.step("code", "; ".join(facts))
    for note in live_code.notes(project.experiment, project.source, project.listing, project.program):
        progress.warn(note)
    for note in missing_content(project.listing):
        progress.warn(note)
    if in_place := project.read_in_place():
        progress.warn(
            f"A full path leads to the live {listed(in_place)}, so the run fails if that is edited before it ends. "
            "Write a relative path to use the frozen copy."
        )
    for name in _unread_swept_names(project):
        if not name.isupper() and name not in manifest.variable_names:
            progress.warn(
                f"The command does not name ${name}, so the program sees it only if it reads its environment."
            )
    return plan._replace(code=code, manifest=manifest)


def reads_dotenv(project: Project) -> bool:
    return bool(re.search(READS_DOTENV, project.program.text))


def find_dotenv(project: Project, caller: Caller) -> dotenv_files.Contents:
    paths = project.listing.dotenv
    if ".env" not in paths and "dotenv" in project.program.text:
        paths = [*paths, dotenv_files.ABOVE]
    return dotenv_files.find_contents(project.source.project, paths, caller)


def with_dotenv(plan: Plan, contents: dotenv_files.Contents) -> Plan:
    assert plan.manifest
    contents = dotenv_files.withholding(contents, plan.request.experiment.withheld_variables)
    plan.manifest.dotenv = dotenv_files.checksums(contents, plan.request.experiment.secrets)
    secrets = {**plan.secrets, **dotenv_files.as_secret(contents)}
    return plan._replace(secrets=secrets)


def inherited_names(experiment: Experiment, manifest: Manifest) -> set[str]:
    """Return the variables that the code may read, and that the experiment does not set."""
    in_env = {match[1] or match[2] for value in experiment.env.values() for match in VARIABLE.finditer(value)}
    return (set(manifest.variable_names) - experiment.env.keys() | in_env) - {*experiment.vars, *experiment.secrets}


def inherited_environment(plan: Plan) -> dict[str, str]:
    """Return the variables that the job inherits. There are none if the site or the user has told sbatch so."""
    experiment = plan.request.experiment
    if not plan.backend.passes_environment(plan.request._replace(site=plan.request.site._replace(secrets=None))):
        return {}
    own = {*experiment.vars, *experiment.secrets}
    return {name: value for name, value in job_environment({}).items() if name not in own}


def with_inherited(plan: Plan) -> Plan:
    return plan._replace(inherited=record_inherited(plan, inherited_environment(plan)))


def record_inherited(plan: Plan, environment: Mapping[str, str]) -> Inherited:
    assert plan.manifest
    names = inherited_names(plan.request.experiment, plan.manifest)
    if plan.request.site.secrets == "file":  # such a site may drop variables, so a rerun compares them and sets none
        return Inherited(values={}, sums=variables.checksums(environment, names))
    return variables.record_inherited(environment, names, [*plan.secrets.values(), *plan.urls])


def point_out_lost_variables(plan: Plan, lost: Iterable[str], progress: Progress) -> None:
    """`lost` are the variables of the user's shell, which is on another machine than the job."""
    assert plan.manifest
    names = inherited_names(plan.request.experiment, plan.manifest)
    read = variables.used_variables(dict.fromkeys(lost, ""), names).keys() - {*plan.request.experiment.vars}
    read -= {*variables.SEARCH_PATHS, *plan.request.experiment.env, *plan.secrets}
    if read := {name for name in read if not has_secret_name(name)}:
        progress.warn(
            f"The program reads {listed(sorted(read))} from your shell, whose variables do not go to another machine. "
            "Set what the job needs under `vars` or `env`."
        )


def record_dependencies(manifest: Manifest, dependencies: Sequence[Dependency]) -> None:
    """Let the job take the outputs of those runs, and accept their changes to its inputs."""
    manifest.takes_outputs = takes_outputs(dependencies)
    for run in (dependency.run for dependency in dependencies):
        from hpckit.snapshot.outputs import load_manifest, manifest_file

        assert run
        earlier = load_manifest(run)
        ancestors = earlier.ancestors if earlier else []
        manifest.ancestors = sorted({*manifest.ancestors, (run.sweep or run).id, *ancestors})
        if earlier and not manifest_file(run).exists():  # The job needs it, and hpckit 0.4 wrote none.
            write_atomically(manifest_file(run), earlier.to_bytes())
