"""Sets up each Python of a job: imports from the frozen code, the manifest's checks, `hpckit.job` and a profiler.

hpckit puts this file on a job's PYTHONPATH as sitecustomize.py. It runs in the user's Python, which may be 3.6.
"""

import importlib.machinery
import importlib.util
import os
import sys

# If a command replaces PYTHONPATH, Python finds this file through a link in one of the project's folders.
HERE = os.path.dirname(os.readlink(__file__) if os.path.islink(__file__) else os.path.abspath(__file__))


def return_to_pythonpath() -> None:
    """Makes hpckit's other files importable, also for the Pythons that this one starts."""
    if HERE not in sys.path:
        sys.path.append(HERE)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [HERE, os.environ.get("PYTHONPATH")]))


def frozen_path(path: str) -> str:
    """Returns the job's own copy of a path in the live project. Any other path is returned unchanged."""
    live = os.environ["HPCKIT_RUN_PROJECT"]
    tree = os.path.realpath(os.path.join(os.environ["HPCKIT_RUN_DIR"], "work"))
    relative = os.path.relpath(os.path.realpath(path), live)
    copy = os.path.realpath(os.path.join(tree, relative))
    is_inside = relative.split(os.sep)[0] != os.pardir and (copy + os.sep).startswith(tree + os.sep)
    endings = ["", ".py", *importlib.machinery.EXTENSION_SUFFIXES]  # The path may name a module.
    return copy if is_inside and any(os.path.exists(copy + ending) for ending in endings) else path


def redirect_imports() -> "list[str]":
    """Makes sys.path and editable installs point to the frozen code. Returns all the paths that Python imports from."""
    # The live entry stays after the frozen one, because it may hold the package's metadata.
    sys.path[:] = list(dict.fromkeys(path for entry in sys.path for path in (frozen_path(entry), entry)))
    tables = []
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):  # setuptools, for a flat layout
            tables.append(module.MAPPING)
            for paths in getattr(module, "NAMESPACES", {}).values():
                paths[:] = map(frozen_path, paths)
        elif name == "editables.redirector":  # hatch and pdm, in their exact mode
            tables.append(module.RedirectingFinder._redirections)
    for table in tables:
        table.update({package: frozen_path(path) for package, path in table.items()})
    return [*sys.path, *(path for table in tables for path in table.values())]


class JobModuleFinder:
    """Provides `hpckit.job`. It is the last import finder, so an environment's own hpckit comes first."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> "importlib.machinery.ModuleSpec | None":
        if name == "hpckit.job":
            return importlib.util.spec_from_file_location(name, os.path.join(HERE, "_hpckit_job.py"))
        if name == "hpckit":
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None


class WandbWatcher:
    """Turns Weights & Biases offline if its server cannot be reached, because it would hang.

    This is the first import finder. It finds nothing, and only notices when wandb is imported.
    """

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name != "wandb" or os.environ.get("WANDB_MODE") or os.environ.get("HPCKIT_RUN_ONLINE"):
            return
        import urllib.error
        import urllib.request

        try:
            urllib.request.urlopen(os.environ.get("WANDB_BASE_URL") or "https://api.wandb.ai", timeout=5).close()
        except Exception as error:
            has_answered = isinstance(error, urllib.error.HTTPError) or "CERTIFICATE" in str(error)
            if isinstance(error, OSError) and not has_answered:
                os.environ["WANDB_MODE"] = "offline"
                os.environ.setdefault("WANDB_DIR", os.environ["HPCKIT_RUN_DIR"])
                return
        os.environ["HPCKIT_RUN_ONLINE"] = "1"


def enforce_manifest(path: str, import_paths: "list[str]") -> None:
    run_folder = os.environ["HPCKIT_RUN_DIR"]
    try:
        manifest = importlib.import_module("_hpckit_manifest").Manifest.load(path)
    except OSError:  # A container may not see the storage.
        return
    if os.environ.get("RANK", "0") == "0":
        importlib.import_module("_hpckit_packages").record(run_folder, manifest.project, manifest.packages)
    if manifest.takes_outputs:
        importlib.import_module("_hpckit_copy_on_write").start(manifest, run_folder)
    importlib.import_module("_hpckit_audit_hook").AuditHook(manifest, run_folder, import_paths).start()
    importlib.import_module("_hpckit_compiled_writers").start()


def run_shadowed_sitecustomize() -> None:
    """This file hides the environment's own sitecustomize, if there is one."""
    for folder in sys.path:
        spec = importlib.machinery.PathFinder.find_spec("sitecustomize", [folder])
        if spec and spec.loader and spec.origin and os.path.realpath(spec.origin) != os.path.realpath(__file__):
            spec.loader.exec_module(importlib.util.module_from_spec(spec))
            return


if __name__ == "sitecustomize":
    return_to_pythonpath()
    import_paths = []
    if "HPCKIT_RUN_PROJECT" in os.environ and "HPCKIT_RUN_DIR" in os.environ:
        import_paths = redirect_imports()
        sys.meta_path.insert(0, WandbWatcher)
    if "HPCKIT_RUN_MANIFEST" in os.environ:
        enforce_manifest(os.environ["HPCKIT_RUN_MANIFEST"], import_paths)
    if "HPCKIT_RUN_TRACE" in os.environ:
        audit_hook = importlib.import_module("_hpckit_audit_hook")
        audit_hook.trace(os.environ["HPCKIT_RUN_TRACED"], os.environ["HPCKIT_RUN_TRACE"])
    if "HPCKIT_RUN_STACKS" in os.environ:
        importlib.import_module("_hpckit_stacks").enable()
    sys.meta_path.append(JobModuleFinder)
    run_shadowed_sitecustomize()
    if os.environ.get("HPCKIT_RUN_PROFILER"):
        importlib.import_module("_hpckit_profiler").start(os.environ["HPCKIT_RUN_PROFILER"])
