"""The entries of `models` and `datasets`."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from hpckit.spec import values
from hpckit.spec.problems import BadValue, did_you_mean, shown
from hpckit.spec.yamltree import Node
from hpckit.util.patterns import lazy_pattern

HUGGINGFACE, MODELSCOPE = "huggingface", "modelscope"
MAX_SWEPT_REPOS = 100  # that one entry stands for
_SOURCES = {"huggingface": HUGGINGFACE, "hf": HUGGINGFACE, "modelscope": MODELSCOPE}
_NAME = lazy_pattern(r"(?!.*(--|\.\.))(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_VAR = lazy_pattern(r"\$\{(\w+)\}")


class Repo(NamedTuple):
    kind: str  # `model` or `dataset`
    repo: str
    revision: str | None = None
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    source: str = HUGGINGFACE
    config: tuple[str, ...] = ()  # only for a data set

    @property
    def branch(self) -> str:
        return self.revision or ("master" if self.source == MODELSCOPE else "main")

    @property
    def var_names(self) -> list[str]:
        return [name for text in (self.repo, self.revision or "", *self.config) for name in _VAR.findall(text)]

    @property
    def revision_var_names(self) -> list[str]:
        return _VAR.findall(self.revision or self.repo.partition("@")[2])

    def with_vars(self, variables: Mapping[str, str]) -> "Repo":
        """Fill in each `${var}`, which lets -s choose the model. Raise BadValue if the result is not valid."""

        def filled(text: str) -> str:
            if unknown := [name for name in _VAR.findall(text) if name not in variables]:
                raise BadValue(f"there is no var called {unknown[0]}. Declare it under `vars`.")
            return _VAR.sub(lambda match: variables[match[1]], text)

        name = re.sub(r"^(https://(www\.)?(huggingface|hf)\.co|hf:/)/(datasets/)?|/$", "", filled(self.repo))
        name, _, after_at = name.partition("@")
        revision = filled(self.revision or after_at) or None
        if not _NAME.fullmatch(name):
            raise BadValue(f"{shown(name)} is not the name of a {self.kind} on the Hub. Write it like owner/name.")
        if revision and not re.fullmatch(r"(?!.*\.\.)\w[\w./+-]*", revision):
            raise BadValue(f"{shown(revision)} is not a branch, a tag or a commit. Check `revision`.")
        return self._replace(repo=name, revision=revision, config=tuple(map(filled, self.config)))


def read_models(node: Node) -> tuple[Repo, ...]:
    return _read_repos("model", node)


def read_datasets(node: Node) -> tuple[Repo, ...]:
    return _read_repos("dataset", node)


def write_repos(repos: tuple[Repo, ...]) -> list[dict[str, Any]]:
    return [{name: value for name, value in repo._asdict().items() if value and name != "kind"} for repo in repos]


def _read_repos(kind: str, node: Node) -> tuple[Repo, ...]:
    entries = [node] if isinstance(node.value, dict) else values.items(node)
    return tuple(repo for entry in entries for repo in _read(kind, entry))


def source_name(text: str) -> str:
    source = _SOURCES.get(text.lower().replace(" ", ""))
    if source is None:
        raise BadValue(f"{shown(text)} is not a source. Write huggingface or modelscope.")
    return source


def _read(kind: str, entry: Node) -> list[Repo]:
    if not isinstance(entry.value, dict):
        return [Repo(kind, name) for name in values.words(entry)]
    keys = [key for key in Repo._fields[1:] if key != "config" or kind == "dataset"]
    for key in entry.value.keys() - keys:
        guess = "repo" if key in ("name", "id", "repo_id", "path") else did_you_mean(key, keys)
        fix = f"Did you mean `{guess}`?" if guess else f"The keys are: {', '.join(keys)}."
        raise BadValue(f"unknown key {shown(key)} in an entry. {fix}")
    given = {key: node for key, node in entry.value.items() if not node.is_null}
    if "repo" not in given:
        raise BadValue("an entry needs `repo`, as in {repo: owner/name, revision: v1}.")
    lists = {key: values.words(given[key]) if key in given else () for key in ("include", "exclude", "config")}
    revision = values.word(given["revision"]) if "revision" in given else None
    source = source_name(values.line(given["source"])) if "source" in given else HUGGINGFACE
    return [
        Repo(kind, values.word(given["repo"]), revision, lists["include"], lists["exclude"], source, lists["config"])
    ]
