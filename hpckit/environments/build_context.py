"""Running conda, pixi, pip and uv, with their caches on storage and their passwords kept private."""

import configparser
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from hpckit.environments.conda_paths import find_conda
from hpckit.environments.requirements import plain_name
from hpckit.errors import HpckitError, InputError
from hpckit.extras import SHARED_PROGRAMS, need_package
from hpckit.spec.config import Config
from hpckit.util import locks, processes
from hpckit.util.files import data_folder
from hpckit.util.permissions import make_private_folder
from hpckit.util.processes import Finished, quoted, run_tool
from hpckit.util.progress import Progress

# These variables would make a tool install into, or take packages from, some other environment.
_LEAKS = re.compile(
    r"PYTHON(PATH|HOME|USERBASE)|VIRTUAL_ENV|PIP_(USER|TARGET|PREFIX|ROOT|REQUIRE_VIRTUALENV)|UV_(PYTHON|NO_SYNC|PROJECT)"
    r"|PIXI_(IN_SHELL|PROJECT_\w+|ENVIRONMENT_\w+|FROZEN|NO_INSTALL)|GIT_(DIR|WORK_TREE|INDEX_FILE)|HPCKIT_RUN_\w+|BASH_ENV"
)
_PIP_FILES = ("/etc/xdg/pip/pip.conf", "/etc/pip.conf", "~/.pip/pip.conf", "~/.config/pip/pip.conf")
_LIST_PACKAGES = "import importlib.metadata as m; print(*(d.metadata['Name'] for d in m.distributions()))"


class BuildContext:
    """A scratch folder and the environment variables for one solve or one build."""

    def __init__(self, config: Config, modules: Sequence[str], scratch: Path, progress: Progress) -> None:
        self.storage, self.modules, self.scratch, self.progress = config.storage, modules, scratch, progress
        self.lock: int | None = None  # Installers inherit this descriptor, so it stays locked if hpckit is killed.
        self._activated: Path | None = None
        cache = self.caches = self.storage / "cache"
        inherited = variables_with_modules(modules)
        self.environment = {name: value for name, value in inherited.items() if not _LEAKS.fullmatch(name)} | {
            "XDG_CACHE_HOME": str(cache),
            "CONDA_PKGS_DIRS": str(cache / "conda"),
            "MAMBA_ROOT_PREFIX": str(cache / "mamba"),
            "PIP_CACHE_DIR": str(cache / "pip"),
            "UV_CACHE_DIR": str(cache / "uv"),
            "UV_PYTHON_INSTALL_DIR": str(self.storage / "tools" / "python"),
            "TMPDIR": str(scratch),  # a login node's /tmp is too small for CUDA wheels
            "CONDA_REGISTER_ENVS": "false",
            "PYTHONNOUSERSITE": "1",
            "PYTHONUNBUFFERED": "1",
            "PIP_USER": "false",
            "PIP_NO_INPUT": "1",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "NO_COLOR": "1",
            "GIT_CEILING_DIRECTORIES": os.path.realpath(self.storage),  # The storage may be in another repository.
        }
        pips_own = _pips_own_settings(inherited)
        self.conda_mirror = self.hide_login(config.mirrors.get("conda", "")).rstrip("/")
        self.pip_mirror = self.hide_login(config.mirrors.get("pip") or pips_own.get("index-url", ""))
        self.has_no_index = pips_own.get("no-index", "").lower() in ("1", "true", "yes", "on")
        self.replaces_pypi = bool(self.pip_mirror or self.has_no_index)
        self.uv_wheelhouse_options = []
        if self.has_no_index:
            folders = self.hide_login(pips_own.get("find-links", "")).split()
            self.uv_wheelhouse_options = ["--no-index", *(f"--find-links={folder}" for folder in folders)]
        if self.pip_mirror:
            self.environment |= {"PIP_INDEX_URL": self.pip_mirror, "UV_DEFAULT_INDEX": self.pip_mirror}

    def bypass_caches(self) -> None:
        """conda and uv keep packages unpacked, and a purge that has reached an env may have reached those too."""
        self.caches = self.scratch
        self.environment |= {"CONDA_PKGS_DIRS": str(self.scratch / "conda"), "UV_CACHE_DIR": str(self.scratch / "uv")}

    def hide_login(self, text: str) -> str:
        """Move each `user:password@` from the text's URLs to a private netrc, so that no tool records it."""

        def hide(match: re.Match[str]) -> str:
            user, _, password = (urllib.parse.unquote(part) for part in os.path.expandvars(match[2]).partition(":"))
            if unset := re.search(r"\$\{?\w+\}?", os.path.expandvars(match[2])):
                raise InputError(f"The login for {match[3]} needs a variable that is not set: {unset[0]}. Export it.")
            netrc = self.scratch / "netrc"
            own = Path(self.environment.get("NETRC") or os.path.expanduser("~/.netrc"))
            rest = own.read_text() if own.is_file() else ""
            netrc.touch(0o600)
            netrc.write_text(f"machine {match[3]} login {_netrc_word(user)} password {_netrc_word(password)}\n{rest}")
            self.environment["NETRC"] = str(netrc)
            # git reads no other netrc than the home's. It records a clone's URL before this rule applies.
            count = int(self.environment.get("GIT_CONFIG_COUNT", "0"))
            self.environment |= {
                "GIT_CONFIG_COUNT": str(count + 1),
                f"GIT_CONFIG_KEY_{count}": f"url.{os.path.expandvars(match[0])}.insteadOf",
                f"GIT_CONFIG_VALUE_{count}": match[1] + match[3],
            }
            return match[1] + match[3]

        return re.sub(r"(https?://)([^/\s]*)@([^/\s:]+)", hide, text)

    def run(self, doing: str, *argv: str | Path, folder: Path | None = None, is_locked: bool = False) -> Finished:
        """With `is_locked`, the program writes into the env, and so it inherits the env's lock."""

        def show(line: str) -> None:
            if line.strip():
                self.progress.status(f"{doing}: {line.strip()}")

        self.progress.status(doing)
        return run_tool(argv, self.environment, show, folder or self.scratch, self.lock if is_locked else None)

    def must_run(self, doing: str, *argv: str | Path, folder: Path | None = None) -> Finished:
        done = self.run(doing, *argv, folder=folder, is_locked=True)
        if done.code:
            raise HpckitError(f"{doing[0].upper()}{doing[1:]} failed:\n{done.tail()}")
        return done

    def activate(self, prefix: Path, kind: str) -> None:
        """Give the programs that follow the env's PATH and the variables of its packages, as a job would get them."""
        if prefix != self._activated:
            call = f"hpckit_require_built_env() {{ :; }}; hpckit_use_built_{kind} {shlex.quote(str(prefix))}"
            self.environment = _variables_after("environment.sh", call, self.environment, "Activating the env fails")
            self._activated = prefix

    def installed_packages(self, prefix: Path) -> set[str]:
        """Ask the env's own Python, which also shows that it runs."""
        done = self.run("verifying", prefix / "bin/python", "-I", "-c", _LIST_PACKAGES)
        if done.code and "No module named" in done.tail():  # before Python 3.8
            done = self.run("verifying", prefix / "bin/python", "-I", "-m", "pip", "list", "--format=freeze")
        if done.code:
            raise HpckitError(f"The environment was built, but its Python does not run:\n{done.tail()}")
        return {plain_name(name.partition("=")[0]) for line in done.lines for name in line.split()}

    def conda(self) -> str:
        """Find conda, mamba or micromamba. If there is none, offer to install micromamba."""
        return find_conda(self.environment, self.storage) or self._own_tool("micromamba", "conda, mamba or micromamba")

    def pixi(self) -> str:
        path = os.pathsep.join([self.environment.get("PATH", ""), os.path.expanduser("~/.pixi/bin")])
        return shutil.which("pixi", path=path) or self._own_tool("pixi", "pixi")

    def _own_tool(self, name: str, missing: str) -> str:
        """Install a program from conda-forge under storage, if the user agrees."""
        own = self.storage / "tools" / name
        if not own.exists() and not self.progress.confirm(f"No {missing} was found. Install {name} in {own}?"):
            raise InputError(
                f"No {missing} was found. Add one to PATH or to `modules`, or pass -y to install {name} in {own}."
            )
        channel = f"{self.conda_mirror}/conda-forge" if self.conda_mirror else "conda-forge"
        with locks.exclusive(own.with_suffix(".lock"), lambda: None) as lock:
            if not own.exists():
                need_package("rattler", "py-rattler", f"Installing {name}", self.progress)
                draft = self.scratch / name
                bootstrap = (sys.executable, "-m", "hpckit.environments.bootstrap", channel, name, draft)
                self.progress.status(f"installing {name}")
                done = run_tool(bootstrap, self.environment, lambda line: None, self.scratch, lock)
                if done.code:
                    raise HpckitError(f"Installing {name} failed:\n{done.tail()}")
                draft.rename(own)
                self.progress.step("env", f"{name} installed in {own}")
        return str(own / "bin" / name)

    def uv(self) -> str:
        path = os.pathsep.join(
            [os.path.dirname(sys.executable), str(SHARED_PROGRAMS), self.environment.get("PATH", "")]
        )
        if not shutil.which("uv", path=path):
            need_package("uv", "uv", "Building this env", self.progress)
        return shutil.which("uv", path=path) or "uv"


@contextmanager
def open_build_context(config: Config, modules: Sequence[str], progress: Progress) -> Iterator[BuildContext]:
    make_private_folder(config.storage / "cache")  # It gets copies of private packages
    (scratch := config.storage / "cache" / "tmp").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        yield BuildContext(config, modules, Path(folder), progress)


def variables_with_modules(modules: Sequence[str]) -> Mapping[str, str]:
    """The environment variables after `module load`."""
    if not modules:
        return os.environ
    call = f"hpckit_modules=({shlex.join(modules)}); hpckit_load_modules"
    return _variables_after("modules.sh", call, os.environ, f"`module load {' '.join(modules)}` fails on this machine")


def _variables_after(file: str, call: str, environment: Mapping[str, str], failure: str) -> dict[str, str]:
    """Call one of a job's shell functions, which is in this file, and return the variables that it leaves."""
    functions = shlex.quote(str(data_folder("sbatch_templates") / "runtime" / file))
    argv = ["bash", "-c", f"set -e; source {functions}; {call} >&2; env -0"]
    done = processes.run(argv, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        raise InputError(f"{failure}:\n{quoted(done.stderr.decode(errors='replace').splitlines(), 8)}")
    return {name: value for name, _, value in (e.partition("=") for e in os.fsdecode(done.stdout).split("\0") if e)}


def _pips_own_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """uv does not read pip's settings, in which sites name their mirrors and their wheelhouses."""
    files = configparser.RawConfigParser(strict=False)
    with suppress(configparser.Error, UnicodeError):
        files.read([*map(os.path.expanduser, _PIP_FILES), environment.get("PIP_CONFIG_FILE", "")])
    settings = [
        item for section in ("global", "install") if files.has_section(section) for item in files.items(section)
    ]
    settings += [(name[4:], value) for name, value in environment.items() if name.startswith("PIP_") and value]
    return {name.lower().replace("_", "-"): value for name, value in settings}


def _netrc_word(text: str) -> str:
    return text if re.fullmatch(r'[^\s"\\#]+', text) else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
