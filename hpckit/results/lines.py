"""Finding metrics in a line that a program printed."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from hpckit.spec.outcomes import Metric

LONGEST_LINE = 20_000
# The first that a line has is its step.
_STEPS: tuple[str, ...] = (
    "global_step",
    "step",
    "steps",
    "_step",
    "iteration",
    "iter",
    "it",
    "update",
    "frame",
    "frames",
)
_STEPS += ("total_timesteps", "timesteps", "timestep", "batch", "episode")
_NUMBER = r"[-+]?(?:\d{1,3}(?:,\d{3})+(?:\.\d+)?|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?))"
_VALUE = rf"(?P<value>{_NUMBER})(?P<unit>[kKM]|%|[mµu]?s|[KMG]i?B|x)?(?![\w%]|[-.,:]\d)(?P<of>/\d)?"
_QUALIFIER = r"(?i:(?:train|training|val|valid|validation|test|eval|dev|avg|average|mean|best|total|learning|grad) )"
_NAME = rf"(?<![\w/.@=$\\-])(?P<name>{_QUALIFIER}{{0,2}}[^\W\d][\w/.@-]{{0,99}})"
_PAIR = re.compile(rf"{_NAME}(?P<sign> ?: *| *= *){_VALUE}")
_BARE_PAIR = re.compile(rf"{_NAME}(?P<sign> +){_VALUE}")
_USUAL = re.compile(r"(?i)(.*[ _/])?(loss|acc|accuracy|lr|ppl|perplexity|reward|return|bpb|f1|mfu|norm|score)")
_COUNTER = re.compile(
    r"(?i)(?<![\w/-])(epoch|step|iter|iteration|batch|episode|update)(?::? ?\[ *| +#?)(\d+(?:,\d{3})*)\b(?!\.\d)"
)
_TABLE_ROW = re.compile(rf"\| +(?P<name>[\w/]+) +\| (?P<value>{_NUMBER}) +\|")
_BAR = re.compile(r"(?:(?:(?<!\d)\d+%\|[^|]*)?\| *(\d+)/\d+|(?<![\d.])(\d+)it) \[[\d:]+[^,\]]*(?:, *[\d.?]+ ?\w*/\w+)?")
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\))|[\x00-\x08]")
_RANK = re.compile(r"\[(?:rank|default) ?(\d+)\]:? ?| *(\d{1,4}): ")
_WRAPPED = re.compile(rf"\b(?:tensor|array|Array|np\.\w+)\(\[?({_NUMBER})\]?(?:,[^()]*)?\)")
_CALL = re.compile(r"(?<=[\w\]])\((?:[^()]|\([^()]*\))*(?:\)|$)")
_QUOTED_PAIR = re.compile(rf"""["'](?P<name>[^"']{{1,100}})["']: ["']?(?P<value>{_NUMBER})["']?(?=[,}}])""")
_SOURCE = re.compile(
    r"\s*(?:(?:def|class|if|elif|for|while|with|return|import|from|assert|raise|lambda|export|print)\b[ (]"
    r"|#(?!##)|>>>|@\w|\++ "
    r"|[\w.\[\], ]+(?:: [\w.\[\]| ]+)? [-+*/]?= [^-+.\d ]|\w+: [\w.\[\]| ]+ = |(?:slurmstepd|srun|salloc|hpckit): )"
    r"|\s+.*[,(\\]$"
)
_NOT_A_METRIC = re.compile(
    r"(?i:cuda|gpu|cpu|device|(local_|global_|node_)?rank|pid|port|localhost|line|code|exitcode|errno|v_num|version"
    r"|debug|info|warn|warning|critical|root|job_?id|id)|ERROR|Error|.*[a-z](Error|Warning|Exception)"
    r"|(self|args|cfg|config)\..*|.*\.(py|cc|cpp|cu|c|h|sh|go|rs|com|org|edu)|.*-\d{2,}|SLURM\w*"
)
_CLOCK = re.compile(r"(?i).*(time|stamp|date|created|_at)|ts?")
_FACTORS = {"k": 1e3, "K": 1e3, "M": 1e6}


class Reading(NamedTuple):
    values: dict[str, float]
    step: float | None = None
    epoch: float | None = None
    is_bar: bool = False  # its step is a progress bar's count, which may start again at any time
    rank: int = 0


def read_line(line: str, metric: Metric | None = None) -> Reading | None:
    if len(line) > LONGEST_LINE:
        return None
    line, rank = _ESCAPE.sub("", line).rstrip(), 0
    while label := _RANK.match(line):
        line, rank = line[label.end() :], int(label[1] or label[2])
    found = {} if _SOURCE.match(line) else dict(_numbers(line, metric))
    lowered = {name.lower(): name for name in found}
    step = next((found.pop(lowered[name]) for name in _STEPS if name in lowered), None)
    epoch = found.pop(lowered["epoch"]) if "epoch" in lowered else None
    if bar := _BAR.search(line) if step is None else None:
        step = float(bar[1] or bar[2])
    if metric and metric.pattern:
        found.pop(metric.name, None)
        if match := re.search(metric.pattern, line):
            with suppress(ValueError, TypeError):
                step = _float(match["step"]) if match.groupdict().get("step") else step
                group = next(i for i in range(1, match.re.groups + 1) if i != match.re.groupindex.get("step"))
                found[metric.name] = _float(match["value" if "value" in match.re.groupindex else group])
    if not found or any(count is not None and not abs(count) < 1e18 for count in (step, epoch)):
        return None
    return Reading(found, step, epoch, bool(bar), rank)


def _numbers(line: str, metric: Metric | None) -> Iterator[tuple[str, float]]:
    for name, value in _pairs(line, metric):
        if not (_NOT_A_METRIC.fullmatch(name) or (value > 1e9 and _CLOCK.fullmatch(name))) or (
            metric and name == metric.name
        ):
            yield name, value


def _pairs(line: str, metric: Metric | None) -> Iterator[tuple[str, float]]:
    if "(" in line:
        line = _WRAPPED.sub(r"\1", line)
    if 0 <= (start := line.find("{")) < (end := line.rfind("}")) and not re.search(r"\w\([^()]*$", line[:start]):
        yield from _of_a_dict(line[start : end + 1])
        line = f"{line[:start]} {line[end + 1 :]}"
    elif row := _TABLE_ROW.fullmatch(line):
        yield row["name"], _float(row["value"])
    line, bars = _BAR.subn(" | ", line)
    line = _CALL.sub("", line.partition("  # ")[0])
    counters = [(match[1].lower(), _float(match[2])) for match in _COUNTER.finditer(line)]
    pairs = list(_PAIR.finditer(line))
    is_counted = counters or bars or any(pair["name"].lower() in (*_STEPS, "epoch") for pair in pairs)
    yield from counters
    if is_counted:
        pairs += [pair for pair in _BARE_PAIR.finditer(line) if _USUAL.fullmatch(pair["name"])]
    for pair in pairs:
        name = pair["name"].replace(" ", "_")
        # With no step beside it, `lr = 0.1` is a line of a program or of its settings.
        is_assignment = "=" in pair["sign"] and (pair["sign"] != "=" or line[0].isspace())
        is_fraction = pair["of"] and name.lower() not in (*_STEPS, "epoch")
        if (is_counted or not is_assignment or (metric and name == metric.name)) and not is_fraction:
            yield name, _float(pair["value"]) * _FACTORS.get(pair["unit"], 1)


def _of_a_dict(text: str) -> Iterator[tuple[str, float]]:
    as_json = re.sub(r"(?<=: )-?(nan|inf|True|False|None)\b", _json_word, text.replace("'", '"'))
    for spelling in (text, as_json):
        with suppress(ValueError, RecursionError, OverflowError):
            yield from list(_flattened(json.loads(spelling), ""))
            return
    yield from ((pair["name"], _float(pair["value"])) for pair in _QUOTED_PAIR.finditer(text))


def _json_word(match: re.Match[str]) -> str:
    return {"nan": "NaN", "inf": match[0].replace("inf", "Infinity")}.get(match[1], "null")


def _flattened(entries: dict[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for name, value in entries.items():
        if isinstance(value, dict):
            yield from _flattened(value, "" if name in ("metrics", "data") else f"{prefix}{name}/")
        elif type(value) in (int, float) or (isinstance(value, str) and re.fullmatch(_NUMBER, value)):
            yield (prefix + name)[:200], _float(value) if isinstance(value, str) else float(value)


def _float(text: str) -> float:
    return float(text.replace(",", "") if re.fullmatch(_NUMBER, text) else text)
