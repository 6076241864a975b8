"""YAML as a tree of text, with line numbers.

A YAML loader guesses types: `10:00:00` becomes 36000, `3.10` becomes 3.1 and `no` becomes False. So the tree is
built from the parser's events instead, and each key's reader decides what its text means.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from hpckit.errors import InputError
from hpckit.spec.problems import Problems, shown
from hpckit.spec.text import MAX_BYTES, read_text
from hpckit.util.files import for_display

MAX_DEPTH = 20
MAX_ALIASES = 200


class Node(NamedTuple):
    value: "str | list[Node] | dict[str, Node]"
    where: str  # FILE:LINE, or the flag that gave the value
    plain: bool = False  # typed without quotes
    folded: tuple[str, ...] = ()  # the lines as typed, if YAML joined several into this text
    glued: bool = False  # This text ended at a comma with no space after it, so it may be cut short.

    @classmethod
    def from_json(cls, stored: list[Any]) -> "Node":
        value, where, plain, folded, glued = stored
        if isinstance(value, dict):
            value = {key: cls.from_json(item) for key, item in value.items()}
        elif isinstance(value, list):
            value = [cls.from_json(item) for item in value]
        return cls(value, where, plain, tuple(folded), glued)

    @property
    def is_null(self) -> bool:
        return self.plain and self.value in ("", "~", "null", "Null", "NULL")


def read_yaml(path: Path, problems: Problems) -> Node:
    """Read the file's only document. A syntax error is raised, and repeated keys are added to `problems`."""
    text, name = read_text(path), for_display(path)
    try:
        events = yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        return _TreeBuilder(events, text.split("\n"), name, problems).document()
    except yaml.MarkedYAMLError as error:
        raise InputError(f"{name}:{_explain(error, text.split(chr(10)))}") from None
    except yaml.YAMLError:
        control = re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffe\uffff]", text)
        line = text.count("\n", 0, control.start()) + 1 if control else 1
        raise InputError(f"{name}:{line}: this line holds a control character. Retype it.") from None


class _TreeBuilder:
    def __init__(self, events: Iterator[yaml.Event], lines: list[str], name: str, problems: Problems) -> None:
        self.events, self.lines, self.name, self.problems = events, lines, name, problems
        self.anchors: dict[str, tuple[Node, int]] = {}  # with its size
        self.aliases = 0
        self.size = 0  # the characters so far, if every alias were written out

    def document(self) -> Node:
        roots = [self.node(event, 0) for event in self.events if isinstance(event, yaml.NodeEvent)]
        roots = [root for root in roots if not root.is_null]
        if len(roots) > 1:
            raise InputError(f"{roots[1].where}: a second document starts here, after `---`. Give it its own file.")
        return roots[0] if roots else Node({}, f"{self.name}:1")

    def node(self, event: yaml.Event, depth: int) -> Node:
        where = f"{self.name}:{_line(event.start_mark) + 1}"
        if depth > MAX_DEPTH:
            raise InputError(f"{where}: this is nested more than {MAX_DEPTH} deep. Flatten it.")
        if isinstance(event, yaml.AliasEvent):
            return self.alias(str(event.anchor), where)
        tag = getattr(event, "tag", None)
        if tag and not re.fullmatch(r"tag:yaml\.org,2002:(str|int|float|bool|null|seq|map)", tag):
            raise InputError(f"{where}: YAML reads a leading `!` as a tag. Put the value in quotes.")
        size_before = self.size
        if isinstance(event, yaml.ScalarEvent):
            self.size += len(event.value) or 1
            node = self.scalar(event, where)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node(list(self.children(depth)), where)
        else:
            node = Node(self.mapping(depth), where)
        if anchor := getattr(event, "anchor", None):
            self.anchors[anchor] = node, self.size - size_before
        return node

    def scalar(self, event: yaml.ScalarEvent, where: str) -> Node:
        first, last = _line(event.start_mark), _line(event.end_mark)
        joined = last > first and event.style in ("", None, ">", "'")
        after = "".join(self.lines[last : last + 1])[getattr(event.end_mark, "column", 0) :]
        glued = not event.style and re.match(r",[^\s\]}]", after) is not None
        plain = not event.style and event.tag != "tag:yaml.org,2002:str"
        return Node(event.value, where, plain, tuple(self.lines[first : last + 1]) if joined else (), glued)

    def alias(self, anchor: str, where: str) -> Node:
        self.aliases += 1
        if self.aliases > MAX_ALIASES:
            raise InputError(f"{where}: there are more than {MAX_ALIASES} aliases. Share settings with `extends`.")
        if anchor not in self.anchors:
            raise InputError(f"{where}: YAML reads a leading `*` as an alias. Put the value in quotes.")
        node, size = self.anchors[anchor]
        self.size += size or 1
        if self.size > MAX_BYTES:
            raise InputError(f"{where}: with its aliases written out, the file is over the limit of 1 MB. Use fewer.")
        return node

    def children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield self.node(event, depth + 1)

    def mapping(self, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        children = self.children(depth)
        value = Node("", "")
        for key in children:
            previous, value = value, next(children)
            if previous.glued and value.is_null:
                self.problems.add(key.where, "inside {...}, a comma ends the value. Put the whole value in quotes.")
            elif not isinstance(key.value, str):
                self.problems.add(key.where, "a key must be a word. If the braces are text, put the value in quotes.")
            elif key.plain and key.value == "<<":
                sources = value.value if isinstance(value.value, list) else [value]
                for source in sources:
                    if isinstance(source.value, dict):
                        merged = source.value | merged
                    else:
                        self.problems.add(key.where, "`<<` merges mappings only, as in `<<: *base`.")
            elif key.value in own:
                first = own[key.value].where.rpartition(":")[2]
                self.problems.add(key.where, f"{shown(key.value)} is already set on line {first}. Keep one.")
            else:
                own[key.value] = value._replace(where=key.where)
        return merged | own


def _line(mark: object) -> int:
    return int(getattr(mark, "line", 0))


def _explain(error: yaml.MarkedYAMLError, lines: list[str]) -> str:
    """`LINE: cause and fix` for a syntax error. The line is never quoted, because it may hold a secret."""
    problem, context = error.problem or "", error.context or ""
    number = min(_line(error.problem_mark), len(lines) - 1)
    opened = _line(error.context_mark)
    line = lines[number]
    unquoted = re.sub(r"\"[^\"]*\"|'[^']*'", "", line)
    if "flow" in context and (variable := re.search(r"[^\s,\[{]*\$\{\w*\}?[^\s,\]}]*", unquoted)):
        brackets = "[...]" if "sequence" in context else "{...}"
        message = f'inside {brackets}, YAML reads the brace of ${{...}} as syntax. Quote it: "{variable[0]}".'
    elif re.match(r" *\t", line):
        message = "this line is indented with a tab. Use spaces."
    elif odd := [n for n in range(max(0, number - 1), number + 1) if re.search("[\u00a0\u3000]", lines[n])]:
        number = odd[0]
        message = "this line holds a no-break space, which often comes from a web page. Retype its spaces."
    elif line.startswith("```"):
        message = "this is a Markdown fence, copied along with the YAML. Remove the ``` lines."
    elif "nesting" in problem:
        message = f"this is nested more than {MAX_DEPTH} deep. Flatten it."
    elif "escape" in problem or "hexdecimal" in problem or "hexadecimal" in problem:
        message = "a backslash in double quotes starts an escape. Use single quotes, or double the backslash."
    elif "quoted scalar" in context:
        number, message = opened, "the quote that opens here is never closed. Close it."
    elif "flow" in context:
        number, message = opened, "the bracket that opens here is not closed, or a comma is missing."
    elif "simple key" in context:
        number, message = opened, "expected `key: value`, with a space after the colon."
    elif "mapping values" in problem and unquoted.count(": ") + unquoted.endswith(":") > 1 + (line[:1] == " "):
        message = "YAML reads `: ` inside a value as another key. Put the value in quotes, or under `|`."
    elif "mapping values" in problem and number and re.fullmatch(r"\s*[\w-]+[:=]\S.*|\w+ =.*", lines[number - 1]):
        number, message = number - 1, "expected `key: value`, with a space after the colon."
    elif "mapping values" in problem:
        message = "a key cannot start here. Check the indentation, and quote a value that holds `: `."
    else:
        message = f"this is not valid YAML ({problem}). Check the indentation, and quote the whole value."
    return f"{number + 1}: {message}"
