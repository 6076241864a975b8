"""Settling, before a job is queued, where its results are to be pushed."""

from dataclasses import replace

from hpckit.spec.experiment import Experiment
from hpckit.spec.outcomes import FROM_THE_ENVIRONMENT, repository
from hpckit.spec.problems import BadValue, Problems
from hpckit.spec.project import Source
from hpckit.spec.secrets import NO_TOKEN, hub_token, optional_secrets


def ready_to_push(
    experiment: Experiment, source: Source, secrets: dict[str, str], problems: Problems
) -> tuple[Experiment, dict[str, str]]:
    """The experiment with its repository named, and its secrets with the token."""
    if not (target := experiment.results):
        return experiment, secrets
    given = optional_secrets(["HF_TOKEN", "HF_REPO"], source)
    with problems.at(experiment.where("results")):
        if target.push == FROM_THE_ENVIRONMENT:
            if "HF_REPO" not in given:
                raise BadValue("HF_REPO is not set. Export it, or write `results: {push: my-name/my-results}`.")
            experiment = replace(experiment, results=target._replace(push=repository(given["HF_REPO"])))
        if not hub_token(source):
            raise BadValue(NO_TOKEN[0].lower() + NO_TOKEN[1:])
    return experiment, secrets | {name: value for name, value in given.items() if name == "HF_TOKEN"}
