"""Installing the packages of a conda lock."""

import json
import os
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from hpckit.environments.build_context import BuildContext
from hpckit.environments.lockfile import LockFile, Package
from hpckit.environments.pip import pip_install
from hpckit.environments.requirements import Requirements
from hpckit.environments.sources import PYPI_LAYOUT
from hpckit.errors import HpckitError


def install_conda_packages(lock: LockFile, prefix: Path, context: BuildContext, variables: Mapping[str, str]) -> None:
    """Afterwards the context has the env activated, as conda has it when it calls pip."""
    packages = [package for package in lock.packages() if package.manager == "conda"]
    channels = {channel["url"] for channel in lock.parsed()["metadata"].get("channels", [])}
    listing = context.scratch / "explicit.txt"
    listing.write_text("\n".join(["@EXPLICIT", *(_conda_line(package, channels, context) for package in packages), ""]))
    create = (context.conda(), "create", "--yes", "--prefix", prefix, "--file", listing)
    context.must_run(f"installing {len(packages)} conda packages", *create)
    present = {path.name.rsplit("-", 2)[0] for path in (prefix / "conda-meta").glob("*.json")}
    if missing := [package.name for package in packages if package.name not in present]:
        raise HpckitError(f"The installer reported success, but the environment lacks {', '.join(missing[:8])}.")
    _write_variables_as_a_hook(prefix, variables)
    context.activate(prefix, "conda")


def install_pip_packages(
    packages: list[Package], asked: Requirements, prefix: Path, folder: Path, context: BuildContext
) -> None:
    """`asked` has the user's own lines, with the indexes and the folders of wheels that they name."""
    lines = [_pip_line(package, context) for package in packages]
    # In one file, pip wants hashes on all lines or on none.
    for group in ([line for line in lines if "--hash" in line], [line for line in lines if "--hash" not in line]):
        pip_install(
            replace(asked, lines=[*asked.options, *group], constraints=[]), prefix, folder, context, "--no-deps"
        )


def _conda_line(package: Package, channels: set[str], context: BuildContext) -> str:
    url = os.path.expandvars(context.hide_login(package.url))
    tail = url.split("/")[-3:]  # the channel, the platform and the file
    if context.conda_mirror and tail[0] in channels:  # The lock has this channel's name only, and not its URL.
        url = "/".join([context.conda_mirror, *tail])
    return f"{url}#{package.hashes['md5']}" if "md5" in package.hashes else url


def _pip_line(package: Package, context: BuildContext) -> str:
    url, digest = context.hide_login(package.url), package.hashes.get("sha256")
    # A lock from elsewhere names PyPI's own host, which a site with a mirror or a wheelhouse may not reach.
    by_version = not url or (context.replaces_pypi and PYPI_LAYOUT.search(url))
    line = f"{package.name}=={package.version}" if by_version else f"{package.name} @ {url}"
    return f"{line} --hash=sha256:{digest}" if digest and not url.startswith("git+") else line


def _write_variables_as_a_hook(prefix: Path, own: Mapping[str, str]) -> None:
    """Jobs activate with bash alone, which cannot read the JSON in which some packages set variables."""
    variables: dict[str, str] = {}
    for file in sorted((prefix / "etc/conda/env_vars.d").glob("*.json")):
        variables |= json.loads(file.read_bytes())
    if lines := [f"export {name}={shlex.quote(value)}\n" for name, value in {**variables, **own}.items()]:
        hooks = prefix / "etc/conda/activate.d"
        hooks.mkdir(parents=True, exist_ok=True)
        (hooks / "00-variables.sh").write_text("".join(lines))
