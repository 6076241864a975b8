"""What the user asks to be submitted."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from hpckit.backends.table import Feature
from hpckit.runs.dependency import Dependency
from hpckit.runs.kinds import DebugSession, Kind, SbatchScript, Single, Sweep
from hpckit.runs.record import Step
from hpckit.script.directives import as_directives, options_for
from hpckit.slurm.request import Options, read_request
from hpckit.spec import sbatch_options
from hpckit.spec.experiment import KEY_TABLE, Experiment
from hpckit.spec.load import Overrides
from hpckit.spec.problems import Problems
from hpckit.spec.project import Source
from hpckit.spec.site import Site
from hpckit.spec.units import Gpus
from hpckit.spec.yamltree import Node


class SubmitOptions(NamedTuple):
    hold: bool = False
    after: Sequence[str] = ()  # These replace the experiment's own.
    from_steps: Sequence[str] = ()
    dry_run: bool = False  # store nothing
    check: bool = True
    thorough: bool = False  # trust no cache, and ask sbatch too
    profiler: str | None = None
    skip_data: bool = False


class PipelineRequest(NamedTuple):
    name: str
    steps: Mapping[str, Step]  # The id of a step that is to be queued is `.STEP`.
    rerun_of: str | None = None


class JobRequest(NamedTuple):
    experiment: Experiment
    source: Source
    site: Site
    overrides: Overrides
    kind: Kind = Single()  # an experiment with a `sweep` gets the kind Sweep once a backend has laid its trials out
    dependencies: Sequence[Dependency] = ()  # The planner finds them from the experiment's `after`.
    pipeline: PipelineRequest | None = None  # the new pipeline, if this request is one of its steps
    step: str | None = None  # the name of that step

    @property
    def existing(self) -> SbatchScript | None:
        """The user's own sbatch script, if the request is for one."""
        return self.kind if isinstance(self.kind, SbatchScript) else None

    def for_one_job(self) -> "JobRequest":
        """Return what the scheduler is asked for. One job of a sweep may hold several trials."""
        if not isinstance(self.kind, Sweep):
            return self
        job = Experiment.from_json(self.kind.layout["job"])
        return self._replace(experiment=replace(job, origins=self.experiment.origins))

    def needed_features(self, options: SubmitOptions) -> dict[Feature, str]:
        """Return the features that the request needs, each with the flag or the line that asks for it."""
        experiment, needed = self.experiment, {}
        file = experiment.where("file")
        if self.existing:
            needed[Feature.SBATCH_SCRIPT] = file
        if isinstance(self.kind, DebugSession):
            needed[Feature.SHELL] = ""
        if options.hold:
            needed[Feature.HOLD] = "--hold"
        if experiment.after:
            needed[Feature.AFTER] = self.where("after")
        if experiment.time:
            needed[Feature.TIME_LIMIT] = self.where("time")
        if experiment.requeue:
            needed[Feature.REQUEUE] = self.where("requeue")
        if "array" in experiment.sbatch:
            needed[Feature.JOB_ARRAY] = experiment.where("sbatch.array") or file
        if (experiment.nodes or 1) > 1:
            needed[Feature.MULTI_NODE] = experiment.where("nodes") or file
        return needed

    def where(self, key: str) -> str:
        """Return the line or the flag that sets a key, in hpckit's spelling or in sbatch's. Else return the file."""
        experiment = self.experiment
        if getattr(experiment, key, None) is not None and experiment.where(key):
            return experiment.where(key)
        for name in (key, *sbatch_options.CLASHES.get(key, ())):
            if place := experiment.where(f"sbatch.{name}"):
                return place
        return experiment.where("file") or "the request"

    def components(self) -> list[Options]:
        """Return the sbatch options that Slurm will see. Only a heterogeneous job has more than one set."""
        if not self.existing:
            return [options_for(self.experiment, self.site)]
        first, *others = self.existing.components
        return [{**first, **self.command_line()}, *others]

    def command_line(self) -> Options:
        """Return the options for sbatch's command line, where they overrule the script."""
        return self.existing.command_line if self.existing else {}

    def with_sbatch_option(self, option: str, value: str, where: str, problems: Problems) -> "JobRequest":
        """Add an option that the request has left open. `where` names its source, for messages."""
        experiment, script = self.experiment, self.existing
        origins = {**experiment.origins, option: where, f"sbatch.{option}": where}
        if script:
            options = {**script.components[0], option: value}
            command_line = {**script.command_line, option: value}
            kind = SbatchScript(
                script.batch, script.text, script.header, [options, *script.components[1:]], command_line
            )
            flags = self.overrides._replace(keys={f"sbatch.{option}": value, **self.overrides.keys})  # for a rerun
            experiment = with_summary(replace(experiment, origins=origins), options)
            return self._replace(experiment=experiment, kind=kind, overrides=flags)
        if option not in KEY_TABLE or option == "gpus":
            return self._replace(
                experiment=replace(experiment, sbatch={**experiment.sbatch, option: value}, origins=origins)
            )
        with problems.at(where):
            typed = f"{value}M" if option == "mem" and value.isdecimal() else value  # For sbatch, these are megabytes.
            experiment = replace(experiment, **{option: KEY_TABLE[option].read(Node(typed, where))}, origins=origins)
        return self._replace(experiment=experiment)

    def stub(self) -> str:
        """Return a script that asks for the same resources, and does nothing."""
        if self.existing:
            header = self.existing.header
        else:
            header = [f"#SBATCH {line}" for line in as_directives(self.components()[0])]
        return "\n".join(["#!/bin/bash", *header, "true\n"])


def with_summary(experiment: Experiment, options: Options) -> Experiment:
    """Give the experiment of an sbatch script the keys that its options stand for."""
    request = read_request(options)
    return replace(
        experiment,
        partition=experiment.partition or ",".join(request.partitions) or None,
        nodes=request.nodes,
        gpus=next((Gpus(number, kind or None) for kind, number in request.gpus.items()), None),
        cpus=request.cpus if request.cpus > 1 else None,
        mem=request.mem or None,
        time=request.time,
        account=request.account,
        sbatch=options,
    )
