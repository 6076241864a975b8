"""Points the editable installs of a built environment at the code that HPCKIT_RUN_CODE names.

Many runs share one environment, and each has its own frozen code. The build therefore moves the installers' `.pth`
and `.py` files out of site-packages, and this module applies them when Python starts. It is installed there as
_hpckit_editable, in a Python that may be 3.6 and has no hpckit.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec

PLACEHOLDER = "@HPCKIT_RUN_CODE@"  # stands for the project in the files that were moved
_applied: "set[str]" = set()


class BuiltModuleFinder:
    """Finds the compiled and generated modules of a package. It is needed where the code is the live project."""

    def __init__(self, code: str, built: str) -> None:
        from importlib.machinery import PathFinder  # Once this finder is in place, the import would call it.

        self.code, self.built, self.finder = code, built, PathFinder

    def find_spec(self, name: str, path: "Sequence[str] | None" = None, target: object = None) -> "ModuleSpec | None":
        folders = [os.path.abspath(folder) for folder in (sys.path if path is None else path)]
        own = [self.built + folder[len(self.code) :] for folder in folders if f"{folder}/".startswith(f"{self.code}/")]
        spec = self.finder.find_spec(name, own)
        return spec if spec and spec.loader else None


def apply(moved: str, built: str, packages: "Sequence[str]") -> None:
    """`built` has the files that the build made in the project. `packages` are the folders in there to import from."""
    code = os.environ.get("HPCKIT_RUN_CODE")
    if not code or moved in _applied:  # In a venv, Python reads each .pth file twice.
        return
    _applied.add(moved)
    names = sorted(os.listdir(moved), key=lambda name: (name.endswith(".pth"), name))
    for name in names:
        with open(f"{moved}/{name}", encoding="utf-8") as file:
            text = file.read()
        if name.endswith(".py"):
            module = sys.modules[name[:-3]] = type(sys)(name[:-3])
            module.__file__ = os.path.join(os.path.dirname(__file__), name)
            _run(text, code, vars(module))
        else:
            _apply_path_file(text, code)
    if packages and "HPCKIT_RUN_MANIFEST" not in os.environ:  # A submitted job has links to those files.
        sys.meta_path.insert(0, BuiltModuleFinder(code, built))
        sys.path.extend(packages)


def _apply_path_file(text: str, code: str) -> None:
    for line in text.splitlines():
        if line.startswith(("import ", "import\t")):
            _run(line, code, {})
        elif line.strip() and not line.startswith("#"):
            sys.path.append(os.path.join(os.path.dirname(__file__), line.rstrip().replace(PLACEHOLDER, code)))


def _run(source: str, code: str, variables: "dict[str, object]") -> None:
    in_a_string = "".join(f"\\U{ord(character):08x}" for character in code)
    exec(source.replace(PLACEHOLDER, in_a_string), variables)
