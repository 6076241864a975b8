"""The pip part of a conda lock, solved on top of what conda provides.

uv does that in seconds, without installing anything. Where it cannot, pip installs the packages into a temporary
copy of the env, as conda would have it do, and the lock gets what pip chose.

conda-lock's own pip solver is not used. It looks up conda's torch on PyPI and follows it to CUDA wheels, which takes
many minutes and then fails or adds a second torch.
"""

import platform
import re
import zipfile
from pathlib import Path
from typing import Any

from packaging import tags
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from hpckit.environments.build_context import BuildContext
from hpckit.environments.conda_install import install_conda_packages
from hpckit.environments.lockfile import LockFile, Package
from hpckit.environments.pins import from_freeze
from hpckit.environments.pip import freeze, pip_install, with_local_packages
from hpckit.environments.project_copy import ProjectCopy
from hpckit.environments.project_use import installed_from_paths
from hpckit.environments.requirements import Requirements, plain_name
from hpckit.environments.sources import this_platform
from hpckit.util import toml

_GLIBC = 28  # minor version: what conda-lock assumes, and RHEL 8 has
_PYPI_NAMES = {
    **{f"python-{name}": (name,) for name in "build duckdb flatbuffers graphviz kaleido lmdb tzdata xxhash".split()},  # noqa: SIM905
    "pytorch": ("torch",),
    "brotli-python": ("brotli",),
    "dask-core": ("dask",),
    "faiss": ("faiss-cpu", "faiss-gpu"),
    "matplotlib-base": ("matplotlib",),
    "msgpack-python": ("msgpack",),
    "mujoco-python": ("mujoco",),
    "py-opencv": ("opencv-python", "opencv-python-headless"),
    "py-xgboost": ("xgboost",),
    "pytables": ("tables",),
    "ray-core": ("ray",),
    "torchtriton": ("triton",),
}
# On PyPI these bring CUDA libraries that conda has already, or have other version numbers.
_NEVER_FROM_PYPI = re.compile(r"torch(vision|audio)?|triton|jaxlib|tensorflow|xgboost|cupy|opencv-.*|faiss-.*")


def solve_pip(
    pip: Requirements, conda: LockFile, file: Path, context: BuildContext, copy: ProjectCopy
) -> list[dict[str, Any]]:
    """Return the lock's entries for the pip packages. The local packages get none, but their dependencies do."""
    asked = with_local_packages(pip, copy)
    entries = None if context.has_no_index else solve_with_uv(asked, conda.packages(), file, context)
    return _solve_with_pip(asked, conda, file, context) if entries is None else entries


def _solve_with_pip(asked: Requirements, conda: LockFile, file: Path, context: BuildContext) -> list[dict[str, Any]]:
    prefix = context.scratch / "trial"
    install_conda_packages(conda, prefix, context, {})
    before = freeze(prefix, context)
    pip_install(asked, prefix, file.parent, context)
    local = {plain_name(re.split(r"-\d|\.egg-link", name)[0]) for name in _from_local_lines(prefix)}
    entries: list[dict[str, Any]] = []
    for line in (from_freeze(line) for line in freeze(prefix, context) if line not in before):
        name, version, url = re.findall(r"(\S+?)(?:==(\S+)| @ (\S+))|$", line)[0]
        if name and not line.startswith("-e") and plain_name(name) not in local:
            entry = {"name": plain_name(name), "version": version or "0", "manager": "pip", "platform": this_platform()}
            # With no URL, pip finds the file where it has found it now, such as in the site's wheelhouse.
            entries.append(entry | {"dependencies": {}, "url": url, "hash": {}, "category": "main", "optional": False})
    return entries


def _from_local_lines(prefix: Path) -> list[str]:
    clones = prefix.resolve() / "src"
    return [name for name, (path, _) in installed_from_paths(prefix).items() if not path.is_relative_to(clones)]


def solve_with_uv(
    pip: Requirements, conda: list[Package], file: Path, context: BuildContext
) -> list[dict[str, Any]] | None:
    provided = _provided(conda)
    python = next(package.version for package in conda if package.name == "python")
    asked, held, answer = (context.scratch / name for name in ("requirements.in", "constraints.txt", "pylock.toml"))
    asked.write_text(context.hide_login("\n".join(pip.lines)))
    if macos := platform.mac_ver()[0]:  # else uv solves for macOS 13, and passes over newer wheels
        context.environment.setdefault("MACOSX_DEPLOYMENT_TARGET", ".".join(macos.split(".")[:2]))
    # PyPI knows each package's extras, so the first try replaces few packages by stand-ins. If PyPI lacks one of
    # conda's versions, that try fails, and the second replaces them all.
    for stood_in_for in (_NEVER_FROM_PYPI, re.compile(".*")):
        pins = [
            f"{name} @ {_stand_in(name, version, context.scratch).as_uri()}"
            if stood_in_for.fullmatch(name)
            else f"{name}=={version}"
            for name, version in provided.items()
        ]
        held.write_text("\n".join([*pins, *pip.constraints]))
        done = context.run(
            f"locking the pip packages of {file.name}",
            *(context.uv(), "pip", "compile", asked, "--constraint", held, "--output-file", answer, "--no-config"),
            *("--python-version", python, "--python-platform", _uv_platform(), "--no-python-downloads"),
            *("--index-strategy", "unsafe-best-match", "--quiet"),  # as pip chooses between several indexes
            folder=file.parent,
        )
        if not done.code:
            packages = toml.loads(answer.read_text()).get("packages", [])
            remote = [package for package in packages if not _is_local(package) and package["name"] not in provided]
            entries = [_entry(package, python) for package in remote]
            return entries if all(entry["url"] for entry in entries) else None
    return None


def _is_local(package: dict[str, Any]) -> bool:
    archive = package.get("archive", {})
    return "directory" in package or "path" in archive or archive.get("url", "").startswith("file:")


def _provided(conda: list[Package]) -> dict[str, str]:
    versions: dict[str, str] = {}
    for package in conda:
        if "python" not in package.dependencies:
            continue
        try:
            version = str(Version(package.version))
        except InvalidVersion:
            continue
        versions |= dict.fromkeys(_PYPI_NAMES.get(package.name, [canonicalize_name(package.name)]), version)
    return versions


def _stand_in(name: str, version: str, folder: Path) -> Path:
    """Make an empty wheel with this name and version, and with no dependencies."""
    stem = f"{re.sub('[-.]', '_', name)}-{version}"
    with zipfile.ZipFile(wheel := folder / f"{stem}-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{stem}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        archive.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{stem}.dist-info/RECORD", "")
    return wheel


def _entry(package: dict[str, Any], python: str) -> dict[str, Any]:
    entry = {"name": package["name"], "version": package.get("version", "0"), "manager": "pip"}
    entry |= {"platform": this_platform(), "dependencies": {}}
    if git := package.get("vcs"):
        folder = f"#subdirectory={git['subdirectory']}" if git.get("subdirectory") else ""
        url = f"git+{git['url'].removeprefix('git+')}@{git['commit-id']}{folder}"
        entry |= {"url": url, "hash": {"sha256": git["commit-id"]}, "source": {"type": "url", "url": url}}
    else:
        chosen = _best_wheel(package.get("wheels", []), python) or package.get("sdist") or package.get("archive") or {}
        url = chosen.get("url", "")  # A wheel from a local folder has none that others could use.
        digests = {kind: digest for kind, digest in chosen.get("hashes", {}).items() if kind == "sha256"}
        entry |= {"url": "" if url.startswith("file:") else url, "hash": digests}
    return entry | {"category": "main", "optional": False}


def _best_wheel(wheels: list[dict[str, Any]], python: str) -> dict[str, Any] | None:
    """uv lists every wheel that fits. This is the one that pip would take."""
    version = Version(python).release[:2]
    platforms = list(tags.platform_tags())
    too_new = re.compile(r"manylinux_2_([0-9]+)")
    platforms = [name for name in platforms if not (match := too_new.match(name)) or int(match[1]) <= _GLIBC]
    interpreter = "cp{}{}".format(*version)
    order = [
        *tags.cpython_tags(version, [interpreter], platforms),
        *tags.compatible_tags(version, interpreter, platforms),
    ]
    names = (wheel.get("name") or wheel.get("url", wheel.get("path", "")).rpartition("/")[2] for wheel in wheels)
    offers = zip((parse_wheel_filename(name.replace("%2B", "+"))[3] for name in names), wheels, strict=True)
    by_tag = {tag: wheel for fitting, wheel in offers for tag in fitting}
    return next((by_tag[tag] for tag in order if tag in by_tag), None)


def _uv_platform() -> str:
    system, _, processor = this_platform().partition("-")
    processor = {"64": "x86_64", "arm64": "aarch64"}.get(processor, processor)
    return f"{processor}-apple-darwin" if system == "osx" else f"{processor}-manylinux_2_{_GLIBC}"
