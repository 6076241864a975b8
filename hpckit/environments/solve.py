"""From an environment file to its lock. conda-lock solves the conda packages, and `pip_solver` the rest."""

import json
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import yaml

from hpckit.environments.build_context import BuildContext
from hpckit.environments.lockfile import LockFile
from hpckit.environments.project_copy import ProjectCopy
from hpckit.environments.sources import CondaSource, this_platform
from hpckit.errors import InputError
from hpckit.extras import need_package
from hpckit.spec.units import listed
from hpckit.util.files import for_display, write_atomically
from hpckit.util.processes import Finished, quoted
from hpckit.util.verbose import without_passwords

_HEADER = "# Locked by hpckit from {name}, with conda-lock and uv. Commit it. To solve it again: hpckit env lock\n"


def write_lock(
    source: CondaSource,
    file: Path,
    target: Path,
    cuda: str | None,
    context: BuildContext,
    copy: ProjectCopy,
    own_stamps: Mapping[str, str],
) -> LockFile:
    need_package("conda_lock packaging", "conda-lock packaging uv", "Locking an env", context.progress)
    from hpckit.environments.pip_solver import solve_pip

    specs = list(source.conda)
    has_pip_packages = source.pip.lines or source.pip.local
    if has_pip_packages:
        specs += [name for name in ("python", "pip") if not _asks(source.conda, name)]
    widened, lock = _solve_in_the_users_channels(source, specs, file, cuda, context)
    # With CUDA on offer, the solver still prefers a CPU build if that is newer.
    names = [name for name in lock.cpu_builds() if not _asks_for_cpu(specs, name)]
    if cuda and names:
        specs = [f"{spec}[build=*cuda*]" if any(_asks([spec], name) for name in names) else spec for spec in specs]
        specs += [f"{name}[build=*cuda*]" for name in names if not _asks(specs, name)]
        why = f" with a build of {' and '.join(names)} for CUDA {cuda} (`site.cuda` sets the version)"
        lock = _solve(widened, specs, file, cuda, context, why)
    content = lock.parsed()
    if has_pip_packages:
        content["package"] += solve_pip(source.pip, lock, file, context, copy)
    stamps = {"source": source.digest, "cuda": cuda or "none", **own_stamps}
    custom = {f"hpckit_{name}": value for name, value in stamps.items()}
    content["metadata"] |= {"sources": [file.name], "custom_metadata": custom}
    text = _HEADER.format(name=file.name) + without_passwords(yaml.safe_dump(content, sort_keys=False, width=1000))
    if re.search(r"://[^/\s]+(/\S*)?/t/[^$/][^/\s]*/\S+\.(conda|tar\.bz2)", text):
        raise InputError(
            "A channel's address holds a token, which the lock would keep. Write /t/$TOKEN/, and export it."
        )
    write_atomically(target, text)
    return LockFile(target, text)


def _solve_in_the_users_channels(
    source: CondaSource, specs: list[str], file: Path, cuda: str | None, context: BuildContext
) -> tuple[CondaSource, LockFile]:
    """conda also searches the channels of .condarc. They are the second try, so that a lock suits all where it can."""
    try:
        return source, _solve(source, specs, file, cuda, context)
    except InputError:
        own = [name for name in _own_channels(context) if name not in source.channels]
        if own and source.allows_own_channels:
            wider = source._replace(channels=[*source.channels, *own] if source.names_channels else own)
            with suppress(InputError):
                return wider, _solve(wider, specs, file, cuda, context)
        raise


def _solve(
    source: CondaSource, specs: list[str], file: Path, cuda: str | None, context: BuildContext, why: str = ""
) -> LockFile:
    def address(channel: str) -> str:
        is_mirrored = context.conda_mirror and "://" not in channel and not channel.startswith(("/", "defaults"))
        return f"{context.conda_mirror}/{channel}" if is_mirrored else context.hide_login(channel)

    named = [spec.rpartition("::")[0] for spec in specs if "::" in spec]
    channels = [address(channel) for channel in dict.fromkeys([*source.channels, *named])]
    if context.conda_mirror:  # for a package that names its channel, as in conda-forge::six
        context.environment |= dict.fromkeys(("CONDA_CHANNEL_ALIAS", "MAMBA_CHANNEL_ALIAS"), context.conda_mirror)
    asked, names, lock = (context.scratch / name for name in ("environment.yml", "names.json", "conda-lock.yml"))
    asked.write_text(yaml.safe_dump({"channels": channels, "dependencies": specs}))
    names.write_text("{}")  # conda-lock would fetch its table of PyPI names from GitHub, and needs none here
    lock.unlink(missing_ok=True)
    cuda_options = ["--with-cuda", cuda] if cuda else ["--without-cuda"]
    done = context.run(
        f"locking {file.name}",
        *(sys.executable, "-m", "conda_lock", "lock", "--conda", context.conda(), "--platform", this_platform()),
        *("--file", asked, "--lockfile", lock, "--pypi_to_conda_lookup_file", f"file://{names}"),
        *cuda_options,
    )
    if done.code or not lock.exists():
        hint = "" if cuda or "__cuda" not in "".join(done.lines) else "\nIt needs CUDA: ask for a GPU, or pass --gpu."
        reason = _reason(done)
        raise InputError(f"{for_display(file)} cannot be solved{why}:\n{reason}{_lines_named_in(reason, source)}{hint}")
    return LockFile(lock)


def _own_channels(context: BuildContext) -> list[str]:
    """The channels in the user's .condarc. conda and mamba have different commands for this."""
    tool = context.conda()
    done = context.run("reading .condarc", tool, "config", "list" if tool.endswith("mamba") else "--show", "channels")
    return [line.removeprefix("  - ") for line in done.lines if line.startswith("  - ")]


def _lines_named_in(reason: str, source: CondaSource) -> str:
    words = set(re.findall(r"[\w.-]+", reason)) - {"python", "pip"}
    lines = [
        where for spec, where in source.origins.items() if re.split(r"[^\w.-]", spec.rpartition("::")[2])[0] in words
    ]
    return f"\nCheck {listed(lines)}." if lines else ""


def _asks(specs: list[str], name: str) -> bool:
    return any(re.match(rf"(\S+::)?{name}(?![\w.-])", spec) for spec in specs)


def _asks_for_cpu(specs: list[str], name: str) -> bool:
    return _asks(specs, "cpuonly") or _asks(specs, f"{name}-cpu") or _asks([s for s in specs if "cpu" in s], name)


def _reason(done: Finished) -> str:
    """Find the solver's message in conda-lock's output, which has the solver's JSON and then a traceback."""
    text = "\n".join(done.lines)
    before, _, dump = text.partition("    STDOUT:\n")
    said: list[str] = []
    with suppress(ValueError):
        answer = json.JSONDecoder().raw_decode(dump.lstrip())[0]
        said = [answer["message"]] if "message" in answer else answer.get("solver_problems", [])
        said = [entry["message"] for entry in answer.get("log_history", []) if entry.get("level") == "error"] or said
    errors = re.search(r"(?s)    STDERR:\n(.*?)(\nTraceback|$)", dump or before)
    reason = "\n".join(said)
    if not reason:
        reason = errors[1] if errors else "".join(done.lines[-1:])
    return quoted(reason.splitlines()[:30], 30)
