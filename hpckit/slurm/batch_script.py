"""Reads the directives of an sbatch script by Slurm's rules, which differ from the shell's."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from hpckit.spec.problems import Problems, shown

_LONG_BY_SHORT = dict(
    pair.split("=")
    for pair in (  # noqa: SIM905
        "a=array A=account b=begin B=extra-node-info c=cpus-per-task C=constraint d=dependency D=chdir e=error "
        "F=nodefile G=gpus h=help H=hold i=input J=job-name k=no-kill L=licenses m=distribution M=clusters n=ntasks "
        "N=nodes o=output O=overcommit p=partition q=qos Q=quiet s=oversubscribe S=core-spec t=time v=verbose "
        "V=version w=nodelist W=wait x=exclude"
    ).split()
)
# These options take no value, or take one only after `=`.
_FLAGS = frozenset(
    "contiguous exclusive get-user-env help hold ignore-pbs nice no-kill no-requeue overcommit oversubscribe "  # noqa: SIM905
    "parsable propagate quiet reboot requeue spread-job test-only usage use-min-nodes verbose version wait".split()
)
_OTHERS = frozenset(
    "comment cpus-per-gpu export gpus-per-node gpus-per-task gres mem mem-per-cpu mem-per-gpu mincpus "  # noqa: SIM905
    "ntasks-per-node reservation signal time-min wrap".split()
)
_KNOWN = _FLAGS | _OTHERS | set(_LONG_BY_SHORT.values())
_SYNONYMS = {"tasks-per-node": "ntasks-per-node", "cluster": "clusters", "workdir": "chdir"}
_HERE_DOCUMENT = re.compile(r"""(?s)(?<!<)<<-? *\\?['"]?([A-Za-z_]\w*)\b.*?\n\s*\1(?=\n|\Z)""")
_WORD = re.compile(r"""(?:\\.?|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[^\s"'\\#])+""")


class Directive(NamedTuple):
    value: str | bool  # True for a bare flag
    line: int


class BatchScript(NamedTuple):
    header: list[str]  # the lines that Slurm reads, without the `#!` line
    components: list[dict[str, Directive]]  # more than one for a heterogeneous job
    ignored: list[int]  # the line numbers of directives after the first command, which Slurm ignores


class _Word(NamedTuple):
    text: str
    line: int


def read_batch_script(text: str, name: str, problems: Problems) -> BatchScript:
    """Parse a script's directives. `name` is the file's name, for the problems that are found."""
    lines = text.split("\n")
    end = next((n for n, line in enumerate(lines) if line.strip() and not line.lstrip().startswith("#")), len(lines))
    # Slurm joins all lines into one list of words, so an option with no value takes the next line's first word.
    components: list[list[_Word]] = [[]]
    for number, line in enumerate(lines[:end], 1):
        if directive := re.match(r"#(?:SBATCH|SLURM)(.*)", line):
            words = list(_split_words(directive[1], f"{name}:{number}", problems))
            if words and words[0].lower() in ("hetjob", "packjob"):
                components.append([])
                del words[0]
            components[-1] += [_Word(word, number) for word in words]
    commands = _HERE_DOCUMENT.sub(lambda found: "\n" * found[0].count("\n"), text).split("\n")  # It may write a script.
    ignored = [number for number, line in enumerate(commands, 1) if number > end and line.startswith("#SBATCH")]
    return BatchScript(lines[1:end], [_options(words, name, problems) for words in components], ignored)


def _split_words(text: str, where: str, problems: Problems) -> Iterator[str]:
    """Both quotes work alike, a backslash escapes even inside them, and a bare `#` ends the line even inside a word."""
    while (text := text.lstrip()) and not text.startswith("#"):
        match = _WORD.match(text)
        if not match or text.startswith(("'", '"'), match.end()):
            problems.add(where, "a quote in this directive is never closed. Add the closing quote.")
            return
        word = _unquote(match[0])
        if not word:
            return
        yield word
        text = text[match.end() :]


def _unquote(word: str) -> str:
    pieces = re.findall(r"""\\(.?)|"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'|(.)""", word)
    return "".join(
        escaped + re.sub(r"\\(.)", r"\1", double_quoted + single_quoted) + plain
        for escaped, double_quoted, single_quoted, plain in pieces
    )


def _options(words: list[_Word], name: str, problems: Problems) -> dict[str, Directive]:
    options = {}
    while words:
        (word, line), *words = words
        value: str | None
        if word.startswith("--"):
            typed, equals, attached = word[2:].partition("=")
            option, value = long_name(typed), attached if equals else None
        elif word[0] == "-" and word[1:2] in _LONG_BY_SHORT:
            option, value = _LONG_BY_SHORT[word[1]], word[2:] or None
            if value and option in _FLAGS and option != "no-kill":  # This is a group of flags, such as -HO.
                words.insert(0, _Word(f"-{value}", line))
                value = None
        else:
            problems.add(f"{name}:{line}", f"{shown(word)} is not an option. If a value has a space, put it in quotes.")
            continue
        if value is not None:
            options[option] = Directive(value, line)
        elif not _takes_next_word(option, words):
            options[option] = Directive(True, line)
        elif not words or (words[0].line != line and words[0].text.startswith("-")):
            problems.add(f"{name}:{line}", f"{word} has no value, so Slurm would use the next word. Add a value.")
        else:
            options[option] = Directive(words.pop(0).text, line)
    return options


def _takes_next_word(option: str, following: list[_Word]) -> bool:
    if option in _KNOWN:
        return option not in _FLAGS
    # This may be a plugin's option. Only the look of the next word shows whether it takes a value.
    return bool(following) and not following[0].text.startswith("-")


def long_name(typed: str) -> str:
    """sbatch accepts any prefix of a name that matches only one option."""
    if typed in _KNOWN or typed in _SYNONYMS:
        return _SYNONYMS.get(typed, typed)
    matches = [option for option in _KNOWN if option.startswith(typed)]
    return matches[0] if len(matches) == 1 else typed
