"""Reading an sbatch script by Slurm's own rules, which are not the shell's."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from hpckit.spec.problems import Problems, shown

_SHORT = dict(
    pair.split("=")
    for pair in (  # noqa: SIM905
        "a=array A=account b=begin B=extra-node-info c=cpus-per-task C=constraint d=dependency D=chdir e=error "
        "F=nodefile G=gpus h=help H=hold i=input J=job-name k=no-kill L=licenses m=distribution M=clusters n=ntasks "
        "N=nodes o=output O=overcommit p=partition q=qos Q=quiet s=oversubscribe S=core-spec t=time v=verbose "
        "V=version w=nodelist W=wait x=exclude"
    ).split()
)
# These take no value, or one only after `=`.
_FLAGS = frozenset(
    "contiguous exclusive get-user-env help hold ignore-pbs nice no-kill no-requeue overcommit oversubscribe "  # noqa: SIM905
    "parsable propagate quiet reboot requeue spread-job test-only usage use-min-nodes verbose version wait".split()
)
_OTHERS = frozenset(
    "comment cpus-per-gpu export gpus-per-node gpus-per-task gres mem mem-per-cpu mem-per-gpu mincpus "  # noqa: SIM905
    "ntasks-per-node reservation signal time-min wrap".split()
)
_KNOWN = _FLAGS | _OTHERS | set(_SHORT.values())
_SYNONYMS = {"tasks-per-node": "ntasks-per-node", "cluster": "clusters", "workdir": "chdir"}
_WORD = re.compile(r"""(?:\\.?|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[^\s"'\\#])+""")


class Directive(NamedTuple):
    value: str | bool  # True for a bare flag
    line: int


class BatchScript(NamedTuple):
    header: list[str]  # every line that Slurm reads, after the first
    components: list[dict[str, Directive]]  # more than one for a heterogeneous job
    ignored: list[int]  # the lines of directives that come too late


def read_batch_script(text: str, name: str, problems: Problems) -> BatchScript:
    lines = text.split("\n")
    end = next((n for n, line in enumerate(lines) if line.strip() and not line.lstrip().startswith("#")), len(lines))
    # All lines make one list of words, so an option with no value takes the first word of the next line.
    words: list[list[tuple[str, int]]] = [[]]
    for number, line in enumerate(lines[:end], 1):
        if directive := re.match(r"#(?:SBATCH|SLURM)(.*)", line):
            found = list(_words(directive[1], f"{name}:{number}", problems))
            if found[:1] and found[0].lower() in ("hetjob", "packjob"):
                words.append([])
                del found[0]
            words[-1] += [(word, number) for word in found]
    ignored = [number for number, line in enumerate(lines, 1) if number > end and line.startswith("#SBATCH")]
    return BatchScript(lines[1:end], [_options(component, name, problems) for component in words], ignored)


def _words(text: str, where: str, problems: Problems) -> Iterator[str]:
    """Both quotes work alike, a backslash escapes even inside them, and a bare `#` cuts the line even mid-word."""
    while (text := text.lstrip()) and not text.startswith("#"):
        match = _WORD.match(text)
        if not match or text[match.end() : match.end() + 1] in ("'", '"'):
            problems.add(where, "a quote in this directive is never closed. Close it.")
            return
        pieces = re.findall(r"""\\(.?)|"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'|(.)""", match[0])
        word = "".join(escaped + re.sub(r"\\(.)", r"\1", a + b) + plain for escaped, a, b, plain in pieces)
        if not word:
            return
        yield word
        text = text[match.end() :]


def _options(words: list[tuple[str, int]], name: str, problems: Problems) -> dict[str, Directive]:
    options = {}
    while words:
        (word, line), *words = words
        if word.startswith("--"):
            typed, has_value, attached = word[2:].partition("=")
            option = _long_name(typed)
        elif word[0] == "-" and word[1:2] in _SHORT:
            option, attached = _SHORT[word[1]], word[2:]
            if option in _FLAGS and attached and option != "no-kill":  # as in -HO
                words, attached = [(f"-{attached}", line), *words], ""
            has_value = attached
        else:
            problems.add(f"{name}:{line}", f"{shown(word)} is not an option. Quote a value that holds a space.")
            continue
        # Of a plugin's option, nothing tells whether it takes a value but the look of the next word.
        takes_next = option not in _FLAGS and (option in _KNOWN or (bool(words) and not words[0][0].startswith("-")))
        if has_value or not takes_next:
            options[option] = Directive(attached if has_value else True, line)
        elif not words or (words[0][1] != line and words[0][0].startswith("-")):
            problems.add(f"{name}:{line}", f"{word} has no value, so Slurm would take the next word for it. Add one.")
        else:
            options[option] = Directive(words.pop(0)[0], line)
    return options


def _long_name(typed: str) -> str:
    """sbatch accepts any start of a name that fits only one option."""
    if typed in _KNOWN or typed in _SYNONYMS:
        return _SYNONYMS.get(typed, typed)
    fitting = [option for option in _KNOWN if option.startswith(typed)]
    return fitting[0] if len(fitting) == 1 else typed
