"""The `sweep` key, and --sweep. A grid is never built: each trial's values follow from its number."""

import itertools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from hpckit.spec import units, values
from hpckit.spec.problems import BadValue, shown
from hpckit.spec.yamltree import Node
from hpckit.util.patterns import lazy_pattern

MAX_TRIALS = 100_000
METHODS = ("grid", "random", "tpe")
KEYS = ("params", "combinations", "method", "trials", "parallel", "seed", "asha")
_RANGE = lazy_pattern(r"(-?[0-9]{1,18}) ?\.\. ?(-?[0-9]{1,18})(?:\.\.([0-9]{1,18}))?")
# This matches a range in another syntax, the start of a list that a comma has split, or one of Hydra's functions.
_NOT_A_VALUE = lazy_pattern(
    r"[-+0-9_.e]*[0-9] ?\.\.\.? ?[-+0-9_.e]+|\[[^\]]*|\{[^}]*|\{.*\.\..*|\w+\([^)]*|(range|choice|interval)\(.*"
)
_KINDS = {"uniform": "uniform", "log_uniform": "log_uniform", "loguniform": "log_uniform", "int": "int"}
_KINDS |= {"integer": "int", "int_uniform": "int", "range": "int", "choice": "choice", "choices": "choice"}


class Param(NamedTuple):
    kind: str  # choice, int, uniform or log_uniform
    choices: Sequence[str] = ()
    low: float = 0
    high: float = 0
    step: int = 1
    width: int = 0  # the number of digits, if the numbers were typed with leading zeros

    @property
    def is_continuous(self) -> bool:
        return self.kind not in ("choice", "int")

    @property
    def size(self) -> int:
        return len(self.choices) if self.kind == "choice" else int(self.high - self.low) // self.step + 1

    def at(self, index: int) -> str:
        if self.kind == "choice":
            return self.choices[index]
        return f"{self.low:.6g}" if self.is_continuous else f"{int(self.low) + index * self.step:0{self.width}}"

    def with_values_of(self, other: "Param") -> "Param":
        """The values that this one has keep their places."""
        own, added = ([param.at(index) for index in range(param.size)] for param in (self, other))
        if added[: len(own)] == own:
            return other
        known = set(own)
        return Param("choice", [*own, *(value for value in added if value not in known)])

    def as_typed(self) -> Any:
        if self.kind == "int":
            return f"{self.at(0)}..{self.high}..{self.step}"
        return {self.kind: [self.low, self.high] if self.is_continuous else list(self.choices)}


class Asha(NamedTuple):
    min_step: int
    factor: int = 3
    max_step: int | None = None  # no trial is stopped from here on


class Sweep(NamedTuple):
    params: Mapping[str, Param] = {}
    combinations: Sequence[Mapping[str, str]] = ()  # each is tried with every value of the params
    method: str = "grid"
    trials: int | None = None
    parallel: int | None = None
    seed: int = 0
    asha: Asha | None = None
    # If the grid was extended: how many values each param had before each extension. Trials keep their numbers.
    earlier_sizes: Sequence[Sequence[int]] = ()

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*(name for entry in self.combinations for name in entry), *self.params]))

    @property
    def size(self) -> int:
        if self.method != "grid":
            return self.trials or 0
        return max(len(self.combinations), 1) * math.prod(param.size for param in self.params.values())

    @property
    def is_search(self) -> bool:
        return self.method != "grid" or bool(self.asha)

    def values_of(self, names: Collection[str], limit: int) -> list[dict[str, str]]:
        """Every combination of values that a trial may have for these vars."""
        params = {name: param for name, param in self.params.items() if name in names}
        entries = {tuple(item for item in entry.items() if item[0] in names): None for entry in self.combinations}
        count = max(len(entries), 1) * math.prod(param.size for param in params.values())
        if count > limit or any(param.is_continuous for param in params.values()):
            raise BadValue(f"the sweep would need more than {limit} downloads for one entry. Sweep over fewer values.")
        columns = [[(name, param.at(index)) for index in range(param.size)] for name, param in params.items()]
        return [dict([*entry, *row]) for entry in entries or [()] for row in itertools.product(*columns)]

    def without(self, names: Collection[str]) -> "Sweep":
        rest = ({name: text for name, text in entry.items() if name not in names} for entry in self.combinations)
        distinct = list({tuple(entry.items()): entry for entry in rest}.values()) if names else self.combinations
        params = {name: param for name, param in self.params.items() if name not in names}
        return self._replace(params=params, combinations=distinct if any(distinct) else ())

    def with_params(self, params: Mapping[str, Param]) -> "Sweep":
        trials = None if params and self.method == "grid" else self.trials
        return self._replace(params={**self.params, **params}, trials=trials, earlier_sizes=())

    def extended_by(self, other: "Sweep", defaults: Mapping[str, str]) -> "Sweep":
        """Return this grid with the other's values added. The old trials had the default of a param that is new."""
        if self.method != "grid" or [*map(dict, self.combinations)] != [*map(dict, other.combinations)]:
            raise BadValue("only the `params` of a grid can get more values. Rerun it as a new sweep.")
        params = dict(self.params)
        for name in (name for name in other.params if name not in params):
            if name not in defaults:
                raise BadValue(f"the earlier trials have no value for {name}. Rerun it as a new sweep.")
            params[name] = Param("choice", [defaults[name]])
        sizes = [param.size for param in params.values()]
        params |= {name: params[name].with_values_of(param) for name, param in other.params.items()}
        if sizes == [param.size for param in params.values()]:
            return self
        earlier = [[*old, *[1] * (len(sizes) - len(old))] for old in self.earlier_sizes]
        extended = self._replace(params=params, trials=None, earlier_sizes=[*earlier, sizes])
        if extended.size > MAX_TRIALS:
            raise BadValue(f"{extended.size:,} trials are over the limit of {MAX_TRIALS:,}. Use fewer values.")
        return extended

    def grid_values(self, number: int) -> dict[str, str]:
        """The last param changes fastest."""
        number, ranges = self._block_of(number)
        found = {}
        for (name, param), indices in reversed(list(zip(self.params.items(), ranges, strict=True))):
            number, index = divmod(number, len(indices))
            found[name] = param.at(indices[index])
        return {**(self.combinations[number] if self.combinations else {}), **dict(reversed(found.items()))}

    def _block_of(self, number: int) -> tuple[int, list[range]]:
        """Return a trial's place in its block of the grid, and the indices that each param has in that block.

        The first grid is one block. An extension adds a block for each param: its new values, with the old values of
        the params before it, and with all values of the params after it.
        """
        sizes = [*self.earlier_sizes, [param.size for param in self.params.values()]]
        blocks = [[range(size) for size in sizes[0]]]
        for old, new in itertools.pairwise(sizes):
            for place in range(len(new)):
                blocks.append([*map(range, old[:place]), range(old[place], new[place]), *map(range, new[place + 1 :])])
        for block in blocks[:-1]:
            count = max(len(self.combinations), 1) * math.prod(map(len, block))
            if number < count:
                return number, block
            number -= count
        return number, blocks[-1]

    def to_json(self) -> dict[str, Any]:
        params = {name: param._asdict() for name, param in self.params.items()}
        stored = self._asdict() | {"params": params, "asha": self.asha and self.asha._asdict()}
        if not self.earlier_sizes:
            del stored["earlier_sizes"]
        return stored

    def as_typed(self) -> dict[str, Any]:
        return self._replace(earlier_sizes=()).to_json() | {
            "params": {name: param.as_typed() for name, param in self.params.items()}
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Sweep":
        def known(kind: Any, entries: Mapping[str, Any]) -> Any:
            return kind(**{key: entries[key] for key in kind._fields if key in entries})

        params = {name: known(Param, entry) for name, entry in stored["params"].items()}
        sweep: Sweep = known(cls, {**stored, "params": params, "asha": stored["asha"] and known(Asha, stored["asha"])})
        return sweep


def read_sweep(node: Node) -> Sweep:
    if not isinstance(node.value, dict):
        raise BadValue("write it like `sweep: {params: {seed: 0..4}}`.")
    if node.value and not node.value.keys() & KEYS:
        raise BadValue("the values go under `params`, as in `sweep: {params: {seed: 0..4}}`.")
    given = values.entries(node, KEYS, "sweep")
    if "params" in given and isinstance(given["params"].value, list) and "combinations" not in given:
        given["combinations"] = given.pop("params")
    params = given["params"].value if "params" in given else {}
    if not isinstance(params, dict):
        raise BadValue("write `params` like {seed: 0..4, size: [small, base]}.")
    method = values.line(given["method"]).lower() if "method" in given else "grid"
    if method not in METHODS:
        raise BadValue(f"{shown(method)} is not a method. Write one of {', '.join(METHODS)}. `asha:` works with each.")
    return Sweep(
        {values.var_name(name): _param(name, entry) for name, entry in params.items()},
        tuple(map(_combination, values.items(given["combinations"]))) if "combinations" in given else (),
        method,
        _integer(given["trials"], "trials") if "trials" in given else None,
        _integer(given["parallel"], "parallel") if "parallel" in given else None,
        _integer(given["seed"], "seed", lowest=0) if "seed" in given else 0,
        _asha(given["asha"]) if "asha" in given else None,
    )


def read_flag(typed: str) -> tuple[str, Param]:
    name, equals, text = typed.partition("=")
    if not equals or not text:
        raise BadValue(f"{shown(typed)} has no values. Write it like seed=0..9 or lr=1e-3,1e-4.")
    return values.var_name(name), _parse_values(name, text)


def read_array(typed: str) -> tuple[Sequence[int], int | None]:
    """Return the tasks of sbatch's --array, and the most tasks that run at once."""
    part = r"[0-9]{1,9}(-[0-9]{1,9}(:[1-9][0-9]{0,8})?)?"
    if not re.fullmatch(rf"{part}(,{part})*(%[1-9][0-9]*)?", typed):
        raise BadValue(f"{shown(typed)} is not a list of tasks. Write it like 0-9, 1,3,5 or 0-99%10.")
    listed, _, parallel = typed.partition("%")
    ranges = []
    for text in listed.split(","):
        first, *others = map(int, re.split("[-:]", text))
        ranges.append(range(first, (others or [first])[0] + 1, *others[1:]))
    if not all(ranges) or sum(map(len, ranges)) > MAX_TRIALS:
        raise BadValue(f"each range must go from low to high, and there may be {MAX_TRIALS:,} tasks at most.")
    tasks = ranges[0] if len(ranges) == 1 else sorted(set().union(*ranges))
    return tasks, int(parallel) if parallel else None


def _param(name: str, node: Node) -> Param:
    if isinstance(node.value, list):
        if len(node.value) == 1 and node.value[0].plain and ".." in values.text(node.value[0]):
            return _param(name, node.value[0])
        _refuse_other_syntax(
            name, [values.text(item) for item in node.value if item.plain and ".." in values.text(item)]
        )
        return _choices(name, [values.text(item) for item in node.value])
    if not isinstance(node.value, dict):
        if node.is_null:
            raise BadValue(f"{name} has no values. Write them like [a, b] or 0..4.")
        if node.plain or _RANGE.fullmatch(node.value):
            return _parse_values(name, node.value)
        return _choices(name, [node.value])
    (typed, ends), *others = node.value.items() or [("", node)]
    kind = _KINDS.get(typed.lower().replace("-", "_"))
    if kind == "choice" and not others:
        return _choices(name, [values.text(item) for item in values.items(ends)])
    if others or not kind or not isinstance(ends.value, list) or len(ends.value) != 2:
        raise BadValue(f"write {name} as a list, as 0..4, or like {{log_uniform: [1e-5, 1e-2]}}, with uniform or int.")
    if kind == "int":
        first, last = (str(_integer(end, name, lowest=-(10**15))) for end in ends.value)
        return _range(name, first, last, None)
    try:
        low, high = (float(values.text(end)) for end in ends.value)
    except ValueError:
        raise BadValue(f"the ends of {name}'s range must be numbers.") from None
    if not -1e300 < low < high < 1e300 or (kind == "log_uniform" and low <= 0):
        bound = ", above 0" if kind == "log_uniform" else ""
        raise BadValue(f"{name}'s range must go from low to high{bound}. Correct it.")
    return Param(kind, low=low, high=high)


def _parse_values(name: str, text: str) -> Param:
    if match := _RANGE.fullmatch(text.strip()):
        return _range(name, *match.groups())
    import csv

    try:
        (words,) = csv.reader([text], skipinitialspace=True, strict=True)
    except (csv.Error, ValueError):
        raise BadValue(f'the values of {name} have an open quote or a line break. Write them like a,"b,c".') from None
    if "" in words and '""' not in text:
        raise BadValue(f'{name} has an extra comma. Remove it, or write "" for an empty value.')
    _refuse_other_syntax(name, [word for word in words if f'"{word}"' not in text])
    return _choices(name, words)


def _refuse_other_syntax(name: str, unquoted: Sequence[str]) -> None:
    if bad := next((word for word in unquoted if _NOT_A_VALUE.fullmatch(word.strip())), None):
        raise BadValue(
            f"{shown(bad)} is not a value for {name}. Write a,b,c or one range of whole numbers like 0..4. "
            "Put other ranges under `sweep` in the file. If this is text, put it in double quotes."
        )


def _range(name: str, first: str, last: str, step: str | None) -> Param:
    if int(first) > int(last) or not int(step or 1):
        raise BadValue(f"{name}'s range is empty. Go from low to high, in steps above 0, like 0..4 or 0..100..10.")
    width = len(first) if first.startswith("0") and first != "0" else 0
    return Param("int", low=int(first), high=int(last), step=int(step or 1), width=width)


def _choices(name: str, choices: list[str]) -> Param:
    if not choices:
        raise BadValue(f"{name} has no values. Write them like [a, b] or 0..4.")
    return Param("choice", choices)


def _combination(node: Node) -> dict[str, str]:
    if not isinstance(node.value, dict):
        raise BadValue("each entry of `combinations` must set vars, as in {size: small, lr: 1e-3}.")
    return {values.var_name(name): values.text(entry) for name, entry in node.value.items()}


def _asha(node: Node) -> Asha:
    given = values.entries(node, Asha._fields, "asha") if isinstance(node.value, dict) else {}
    if "min_step" not in given:
        raise BadValue("`asha` needs the step at which trials are first compared: {min_step: 100, factor: 3}.")
    factor = _integer(given["factor"], "factor", lowest=2) if "factor" in given else 3
    last = _integer(given["max_step"], "max_step") if "max_step" in given else None
    return Asha(_integer(given["min_step"], "min_step"), factor, last)


def _integer(node: Node, key: str, lowest: int = 1) -> int:
    text = values.line(node).replace("_", "")
    if (
        not re.fullmatch(r"[-+]?[0-9]{1,15}(\.0+|(\.[0-9]+)?e\+?[0-9])?", text)
        or float(text) < lowest
        or float(text) % 1
    ):
        bound = f" of {lowest} or more" if lowest >= 0 else ""
        raise BadValue(f"{key}: {shown(text)} is not a whole number{bound}.")
    return int(float(text))


def check(sweep: Sweep, has_goal: bool, defaults: Mapping[str, str]) -> None:
    """Check a sweep after the flags have been applied."""
    continuous = [name for name, param in sweep.params.items() if param.is_continuous]
    if sweep.method == "grid" and continuous:
        raise BadValue(f"a grid cannot cover the range of {continuous[0]}. Set `method: random` or tpe, and `trials`.")
    if sweep.method == "grid" and sweep.trials not in (None, sweep.size):
        raise BadValue(f"the grid has {units.plural(sweep.size, 'trial')}. Remove `trials`, or set `method: random`.")
    if sweep.method != "grid" and not sweep.trials:
        raise BadValue(f"`method: {sweep.method}` needs a number of trials. Add `trials: 64`.")
    if sweep.size > MAX_TRIALS:
        raise BadValue(f"{sweep.size:,} trials are over the limit of {MAX_TRIALS:,}. Use fewer values, or a search.")
    if (sweep.method == "tpe" or sweep.asha) and not has_goal:
        raise BadValue("this search needs a metric with a goal. Add `metric: {name: val_loss, goal: min}`.")
    for name in sweep.names:
        is_listed = [name in entry for entry in sweep.combinations]
        if name in sweep.params and any(is_listed):
            raise BadValue(f"{name} is in both `params` and `combinations`. Keep one.")
        if any(is_listed) and not all(is_listed) and name not in defaults:
            raise BadValue(f"some combinations lack {name}. Add it to them, or give it a default under `vars`.")
