"""The keys about what a run produces: `metric` and `results`."""

import re
from typing import NamedTuple

from hpckit.spec import values
from hpckit.spec.problems import BadValue, shown
from hpckit.spec.yamltree import Node

FROM_THE_ENVIRONMENT = "$HF_REPO"
GOALS = {word: word[:3] for word in ("min", "minimize", "minimise", "max", "maximize", "maximise")}
NO_STEP = "value number"  # the axis of a metric that has no step, so that hpckit has only counted its values
SUMMARIES = ("last", "best", "mean")


class Metric(NamedTuple):
    name: str
    goal: str | None = None  # `min` or `max`
    pattern: str | None = None
    summary: str | None = None  # one of SUMMARIES. None means `last`.


class Results(NamedTuple):
    push: str  # a repository on the Hub
    private: bool = True


def metric(node: Node) -> Metric:
    if not isinstance(node.value, dict):
        return Metric(values.line(node))
    given = values.entries(node, Metric._fields, "metric")
    if "name" not in given:
        raise BadValue("`name` is missing. Write it like `metric: {name: val_loss, goal: min}`.")
    goal = values.line(given["goal"]).lower() if "goal" in given else None
    if goal and goal not in GOALS:
        raise BadValue(f"{shown(goal)} is not a goal. Write min or max.")
    pattern = _pattern(values.line(given["pattern"])) if "pattern" in given else None
    summary = values.line(given["summary"]).lower() if "summary" in given else None
    if summary and summary not in SUMMARIES:
        raise BadValue(f"{shown(summary)} is not a summary. Write last, best or mean.")
    if summary == "best" and not goal:
        raise BadValue("`summary: best` needs to know which value is best. Add `goal: min` or `goal: max`.")
    return Metric(values.line(given["name"]), goal and GOALS[goal], pattern, summary)


def _pattern(text: str) -> str:
    try:
        compiled = re.compile(text)
    except re.error as error:
        raise BadValue(f"`pattern` is not a regular expression: {error}. Put it in single quotes.") from None
    if compiled.groups <= ("step" in compiled.groupindex):
        raise BadValue(r"`pattern` needs a group around the number, as in 'score is (\S+)'.")
    return text


def results(node: Node) -> Results | None:
    if not isinstance(node.value, dict):
        raise BadValue("write it like `results: {push: my-name/my-results}`.")
    given = values.entries(node, Results._fields, "results")
    target = values.line(given["push"]) if "push" in given else "false"
    if target.lower() in ("false", "no", "off"):
        return None
    is_named = target.lower() not in ("true", "yes", "on", "$hf_repo", "${hf_repo}")
    private = values.flag(given["private"]) if "private" in given else True
    return Results(repository(target) if is_named else FROM_THE_ENVIRONMENT, private)


def repository(text: str) -> str:
    name = re.sub(r"^(https://(www\.)?(huggingface|hf)\.co|hf:/)/(datasets/)?|/$", "", text.strip())
    if not re.fullmatch(r"(?!.*(--|\.\.))\w[\w.-]{0,95}/\w[\w.-]{0,95}", name, re.ASCII):
        # The text is not quoted, because it may be a token in the wrong place.
        raise BadValue("this is not the name of a repository on the Hub. Write it like my-name/my-results.")
    return name
