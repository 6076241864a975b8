"""Running an environment's own pip, and naming the user's line when it fails."""

import re
from dataclasses import replace
from pathlib import Path
from shlex import quote

from hpckit.environments.build_context import BuildContext
from hpckit.environments.project_copy import SOURCE_NAME, ProjectCopy
from hpckit.environments.requirements import Requirements, plain_name
from hpckit.errors import HpckitError
from hpckit.util.files import for_display
from hpckit.util.processes import Finished, quoted
from hpckit.util.verbose import without_passwords


def with_local_packages(asked: Requirements, copy: ProjectCopy) -> Requirements:
    """Add a line for each local package. A folder is taken from the copy."""
    origins = {}
    for package in asked.local:
        path = package.path if package.path.is_file() else copy.path_of_package(package.path)
        origins[package.line_for(path)] = package.where
    return replace(asked, lines=[*asked.lines, *origins], origins=asked.origins | origins)


def pip_install(asked: Requirements, prefix: Path, folder: Path, context: BuildContext, *options: str) -> None:
    """`folder` is where a relative path in an option starts."""
    lines = [_as_asked(line, asked) for line in asked.lines]
    if all(line.startswith("-") and not line.startswith("-e ") for line in lines):
        return
    wanted, constraints = context.scratch / "requirements.txt", context.scratch / "constraints.txt"
    wanted.write_text(context.hide_login("\n".join(lines)))
    constraints.write_text(context.hide_login("\n".join(asked.constraints)))
    pip = (f"{prefix}/bin/python", "-m", "pip", "install", "--progress-bar=off", f"--src={prefix}/src", *options)
    done = context.run("installing pip packages", *pip, "-r", wanted, "-c", constraints, folder=folder, is_locked=True)
    if done.code:
        raise HpckitError(_explain_failure(done, asked, wanted))


def freeze(prefix: Path, context: BuildContext) -> list[str]:
    """A requirement for each installed package."""
    done = context.run("listing the packages", prefix / "bin/python", "-I", "-m", "pip", "freeze", "--all")
    return [line for line in done.lines if re.match(r"-e |[\w.-]+(==| @ )", line)]


def _as_asked(line: str, asked: Requirements) -> str:
    """A clone stays editable, because the wheels of some projects lack their code."""
    clone = _repository_in(line)
    for typed in asked.editable_clones:
        if clone and clone == _repository_in(typed):
            named = re.match(r"([\w.-]+) @ (\S+)$", line)
            if named:
                return f"-e {named[2]}{'&' if '#' in named[2] else '#'}egg={named[1]}"
            return f"-e {line}"
    return line


def _repository_in(line: str) -> str | None:
    address = re.search(r"git\+\w+://(?:[^/\s]*@)?([^@#\s]+)", line)
    return address[1] if address else None


def _explain_failure(done: Finished, asked: Requirements, wanted: Path) -> str:
    output, file = "\n".join(done.lines), re.escape(str(wanted))
    mentions = re.compile(rf"(?:-r )?{file} \(line (\d+)\)|line (\d+) of {file}")

    def line_of(mention: re.Match[str]) -> str:
        return asked.lines[int(mention[1] or mention[2]) - 1]

    failed = re.findall(
        r"(?m)(?:No matching distribution found for|Failed to build|Failed building wheel for) '?([\w.-]+)", output
    )
    line = next((line for line in asked.lines if _name_in(line) in map(plain_name, failed)), None)
    has_stopped_early = "ResolutionImpossible" not in output and "Building wheels for" not in output
    if not line and has_stopped_early and (found := list(mentions.finditer(output))):
        line = line_of(found[-1])  # pip stops at the first package that it cannot read.
    where = line and (asked.origins.get(line) or _origin_by_name(line, asked))
    heading = f"{where}: pip cannot install this line:" if where else "Installing pip packages failed:"
    output = mentions.sub(lambda mention: asked.origins.get(line_of(mention), "the lock"), output)
    output = re.sub(rf"/[^/\s]\S*/{SOURCE_NAME}(?=/)", "", output)
    message = f"{heading}\n{quoted(output.splitlines(), 20)}"
    needed = re.search(r"ModuleNotFoundError: No module named '(\w+)", output)
    if needed and "subprocess-exited-with-error" in output:
        package = quote(without_passwords((line or "PACKAGE").partition(" --")[0]))
        for local in (local for local in asked.local if local.where == where):
            package = ("-e " if local.is_editable else "") + quote(f"./{for_display(local.path)}")
        message += (
            f"\nThe package imports {needed[1]} while it is built, so it must be built after that is installed. Remove "
            "it from that file, and add this to the experiment:\n"
            f"  build: pip install --no-build-isolation {package}"
        )
    return message


def _name_in(line: str) -> str:
    return plain_name(re.split(r"[^\w.-]", line)[0])


def _origin_by_name(line: str, asked: Requirements) -> str | None:
    """A line from a lock is spelt differently from the user's."""
    return next((where for typed, where in asked.origins.items() if _name_in(typed) == _name_in(line)), None)
