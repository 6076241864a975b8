"""Finds the values that a push must keep out of the upload."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from hpckit.spec.experiment import Experiment
from hpckit.spec.secret_rules import MIN_SEARCHED_LENGTH, PATH_VALUE, Place, has_secret_name, is_secret

_NUMBER = re.compile(r"(?![0-9]{11})[-+0-9.,eE ]*")


class Credentials(NamedTuple):
    values: set[str]  # Each of these is a secret wherever it appears.
    # Each of these is a secret only in a text that assigns the value to the name. None stands for any value.
    entries: set[tuple[str, str | None]]


def find_credentials(
    experiment: Experiment,
    used: Mapping[str, str],
    environment: Iterable[tuple[str, str]],
    dotenv: Collection[tuple[str, str]],
    dotenv_names: Iterable[str],
) -> Credentials:
    """`used` has the secrets that the run declares or names. `dotenv_names` are the names that its `.env` had."""
    settings = {**experiment.vars, **experiment.env}
    values = {
        value for name, value in used.items() if name in experiment.secrets or is_secret(name, value, Place.RECORD)
    }
    suspicious = [(name, value) for name, value in (*environment, *settings.items()) if has_secret_name(name)]
    entries: set[tuple[str, str | None]] = set()
    for name, value in (*suspicious, *dotenv):
        if is_secret(name, value, Place.UPLOAD):
            values.add(value)
        elif _is_harmless(value) or settings.get(name) == value:
            continue
        elif (name, value) in dotenv or is_secret(name, value, Place.RECORD):
            entries.add((name, value))
    # A short secret would match by chance, unless it follows its name.
    entries |= {
        (name, value) for name, value in used.items() if value in values and 0 < len(value) < MIN_SEARCHED_LENGTH
    }
    names_without_a_value = set(dotenv_names) - settings.keys() - {name for name, _ in dotenv}
    entries |= {(name, None) for name in names_without_a_value}
    return Credentials({value for value in values if len(value) >= MIN_SEARCHED_LENGTH}, entries)


def _is_harmless(value: str) -> bool:
    return len(value) < MIN_SEARCHED_LENGTH or bool(_NUMBER.fullmatch(value) or PATH_VALUE.fullmatch(value))
