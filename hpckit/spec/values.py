"""Readers for the values in an experiment file. Each takes a YAML node and raises BadValue for a mistake."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise

from hpckit.spec import units
from hpckit.spec.problems import BadValue, did_you_mean, shown
from hpckit.spec.yamltree import Node
from hpckit.util.patterns import lazy_pattern

MAX_NAME_BYTES = 100
ARRAY_TASK = "SLURM_ARRAY_TASK_ID"  # the var that --array sweeps
OFF = ("false", "no", "off", "none")  # the words that turn a key off

# Bash owns these: setting one fails, or changes how the rest of the script is read.
_OWNED = lazy_pattern(
    r"BASH\w*|_|E?UID|PPID|GROUPS|SHELLOPTS|IFS|S?RANDOM|SECONDS|LINENO|EPOCH(SECONDS|REALTIME)|PIPESTATUS"
    r"|FUNCNAME|DIRSTACK|HISTCMD|OPTIND|(OLD)?PWD|HPCKIT_(RUN|STOP|DONE|RANK)_\w+"
)
# These control the system and not the experiment, so a var with such a name is a mistake.
_SYSTEM_VARIABLES = lazy_pattern(
    r"PATH|HOME|USER|LOGNAME|SHELL|TERM|TMPDIR|LANG|CDPATH|PS4|PYTHON(PATH|HOME)|VIRTUAL_ENV|CUDA_VISIBLE_DEVICES"
    r"|(LD|LC|SLURM|SBATCH|SRUN|CONDA|HPCKIT)_\w+"
)
_ARGUMENT = lazy_pattern(r"[+~]{0,2}[A-Za-z_][A-Za-z0-9_./@-]*")
_STARTS_A_COMMAND = lazy_pattern(
    r"\s*(\./\S+|python[\d.]*|bash|sh|cd|export|source|echo|mkdir|cp|rm|pip|uv|conda|module|srun|torchrun"
    r"|deepspeed|accelerate|nvidia-smi|ulimit|make)(\s|$)"
)


def text(node: Node) -> str:
    if not isinstance(node.value, str):
        kind = "list" if isinstance(node.value, list) else "mapping"
        raise BadValue(f"expected one value, not a {kind}. If it is meant as text, put it in quotes.")
    if "\0" in node.value:
        raise BadValue("a value cannot hold a NUL character. Remove it.")
    return node.value


def line(node: Node) -> str:
    value = text(node)
    if re.search(r"[\x00-\x1f]", value.strip()):
        raise BadValue(f"{shown(value)} holds a line break or a control character. Write it on one line.")
    if not value.strip():
        raise BadValue("the value is empty. Give one, or remove the setting.")
    return value.strip()


def word(node: Node) -> str:
    value = line(node)
    if re.search(r"\s", value):
        raise BadValue(f"{shown(value)} holds a space. Write one word.")
    return value


def items(node: Node) -> list[Node]:
    """The entries of a list. A single value counts as a list of one."""
    if isinstance(node.value, dict):
        raise BadValue("expected a list such as [a, b], not a mapping.")
    return node.value if isinstance(node.value, list) else [node]


def entries(node: Node, keys: Sequence[str], under: str) -> dict[str, Node]:
    """Return the entries of a mapping that are set. Refuse a key that is not in `keys`."""
    assert isinstance(node.value, dict)
    for key in node.value.keys() - keys:
        guess = did_you_mean(key, keys)
        fix = f"The keys are: {', '.join(keys)}. Write each as `key: value`."
        if guess and ":" not in key:
            fix = f"Did you mean `{guess}`?"
        raise BadValue(f"unknown key {shown(key)} under `{under}`. {fix}")
    return {key: entry for key, entry in node.value.items() if not entry.is_null}


def flag(node: Node) -> bool:
    word = line(node).lower()
    if word not in ("true", "yes", "on", "false", "no", "off"):
        raise BadValue(f"{shown(word)} is neither true nor false. Write one of them.")
    return word in ("true", "yes", "on")


def words(node: Node) -> tuple[str, ...]:
    return tuple(part for item in items(node) for part in line(item).replace(",", " ").split())


def lines(node: Node) -> tuple[str, ...]:
    return tuple(map(line, items(node)))


def partitions(node: Node) -> str | None:
    return ",".join(words(node)) or None


def count(node: Node) -> int:
    return units.parse_count(text(node))


def gpus(node: Node) -> units.Gpus:
    return units.parse_gpus(text(node))


def memory(node: Node) -> int:
    return units.parse_memory(text(node))


def duration(node: Node) -> int:
    return units.parse_duration(text(node))


def run_name(node: Node) -> str:
    name = line(node)
    if bad := list(filter(_is_unfit_for_a_name, name)):
        raise BadValue(f"a name cannot hold {shown(bad[0])}. Use {shown(name_from(name))} instead.")
    if name.startswith(("-", ".")):
        raise BadValue(f"a name cannot start with {shown(name[0])}. Use {shown(name_from(name))} instead.")
    if len(name.encode()) > MAX_NAME_BYTES:
        raise BadValue(f"the name is over the limit of {MAX_NAME_BYTES} bytes. Shorten it.")
    return name


def _is_unfit_for_a_name(character: str) -> bool:
    """These categories are control characters, line separators, and bytes that are not valid text."""
    return character in "/\\:" or unicodedata.category(character) in ("Cc", "Zl", "Zp", "Cs")


def name_from(stem: str) -> str:
    """The nearest valid run name to a file's or folder's name."""
    name = "".join("-" if _is_unfit_for_a_name(character) else character for character in stem).lstrip("-. ")
    return name.encode()[:MAX_NAME_BYTES].decode(errors="ignore").strip() or "job"


def bash(node: Node) -> str:
    if isinstance(node.value, dict):
        raise BadValue("YAML read `: ` in the command as a key. Put the command in quotes, or under `|`.")
    fix = "Put `|` after the key to keep the lines apart."
    for above, below in pairwise(node.folded):
        if above.rstrip().endswith("\\") and "\\ " in text(node):
            raise BadValue(f"YAML joins these lines, so the backslash would end up inside an argument. {fix}")
        # Programs that write YAML wrap long lines anywhere; a short line before a command was ended on purpose.
        ended = 0 < len(above.strip()) < 70 and not re.search(r"([:;&|>]|>[-+])\s*$", above)
        if ended and _STARTS_A_COMMAND.match(below) and f"\n{below.strip()}" not in text(node):
            raise BadValue(f"YAML joins these lines, so {shown(below.split()[0])} would become an argument. {fix}")
    if node.folded and node.folded[0].rstrip(" +-").endswith(">") and re.search(r"[^\\]\n\s+--?\w", text(node)):
        raise BadValue(
            "under `>`, a line that is indented further starts a new command. Give all lines the same indentation."
        )
    return text(node).strip("\n")


def setup(node: Node) -> str:
    return "\n".join(map(bash, node.value)) if isinstance(node.value, list) else bash(node)


def command(node: Node) -> str | tuple[str, ...]:
    if not isinstance(node.value, list):
        script = bash(node)
        if not script.strip():
            raise BadValue("the command is empty. Write one, such as `run: python train.py`.")
        return script
    argv = tuple(map(text, node.value))
    if not argv or not argv[0].strip():
        raise BadValue("the command is empty. Write one, such as `run: [python, train.py]`.")
    # Where other commas have a space after them, one that has none was typed as a part of the word.
    glued = [item.value for item in node.value[:-1] if item.glued]
    if glued and len(glued) < len(argv) - 1:
        raise BadValue(f"inside [...], the comma after {shown(str(glued[0]))} ends the word. Quote it, or add a space.")
    if re.match(r"[^/\s]+\s", argv[0]):
        raise BadValue(
            f"a list is one command with a word in each entry, and no program is called {shown(argv[0])}. "
            "Split it into words, or write lines of bash under `run: |`."
        )
    return argv


def secret_names(node: Node) -> tuple[str, ...]:
    # No message quotes the text, because people paste values here.
    names = () if isinstance(node.value, dict) else words(node)
    if isinstance(node.value, dict) or not all(map(_is_a_name, names)):
        raise BadValue("list names only, as in `secrets: [HF_TOKEN]`. Put the values in the environment or in .env.")
    return tuple(dict.fromkeys(map(env_name, names)))


def _is_a_name(text: str) -> bool:
    is_token = re.search(r"(?=[A-Za-z0-9]*[a-z])[A-Za-z0-9]{24}", text)
    return text.isidentifier() and text.isascii() and not is_token


def env_name(name: str) -> str:
    if re.match(r"\w+[=:]", name):
        raise BadValue("write `NAME: value`, with a colon and a space.")
    if not (name.isidentifier() and name.isascii()):
        example = re.sub(r"^(?=[0-9])|\W", "_", name, flags=re.ASCII) or "lr"
        raise BadValue(f"{shown(name)} cannot be the name of a shell variable. Use {shown(example)} instead.")
    if _OWNED.fullmatch(name):
        raise BadValue(f"{name} is set by the job's shell. Choose another name.")
    return name


def var_name(name: str) -> str:
    """The name of an argument passes here too, because only the merged experiment shows whether it has `args`."""
    if name == ARRAY_TASK or (_ARGUMENT.fullmatch(name) and not name.isidentifier()):
        return name
    if _SYSTEM_VARIABLES.fullmatch(env_name(name)):
        raise BadValue(
            f"a var called {name} would change how the job runs. Choose another name, or set it under `env`."
        )
    return name
