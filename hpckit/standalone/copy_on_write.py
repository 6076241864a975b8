"""Keeps a job's Python from changing the outputs of the runs that the job has waited for.

It gets a private file before it writes to a shared one, and it may not write into those runs' folders.
Jobs import this file as _hpckit_copy_on_write, in a Python that may be 3.6 and has no hpckit.
"""

import errno
import os
import stat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from hpckit.standalone import audit_hook
    from hpckit.standalone import manifest as files
else:
    import _hpckit_audit_hook as audit_hook


class CopyOnWrite:
    def __init__(self, run_folder: str, earlier_folders: "list[str]") -> None:
        self.run_folder = run_folder
        self.roots = [f"{run_folder}/", f"{os.path.realpath(run_folder)}/"]
        self.earlier = list({f"{path}/" for folder in earlier_folders for path in (folder, os.path.realpath(folder))})

    def on_event(self, event: str, arguments: "tuple[Any, ...]") -> None:
        if event in audit_hook.FOLDER_CHANGES:
            for file in audit_hook.changed_paths(event, arguments):
                self.refuse_earlier_folder(file)
        elif event != "open":
            self.make_private(arguments[0], is_replaced=False)
        elif arguments[2] & audit_hook.WRITE_FLAGS:
            self.refuse_earlier_folder(arguments[0])
            self.make_private(arguments[0], is_replaced=bool(arguments[2] & os.O_TRUNC))

    def refuse_earlier_folder(self, file: "Any") -> None:
        """A program may have saved the full path of its output folder in a checkpoint or a config."""
        if audit_hook.relative(file, self.earlier) is not None:
            cause = "A job may not change the folder of an earlier run. Write to a relative path"
            raise PermissionError(errno.EACCES, cause, file)

    def make_private(self, file: "Any", is_replaced: bool) -> None:
        if audit_hook.relative(file, self.roots) is None:
            return
        try:
            shared = os.stat(file)
        except OSError:
            return
        if shared.st_mode & 0o200 or not stat.S_ISREG(shared.st_mode):
            return
        own = self._last_step_in_the_run(os.fsdecode(file))
        if not own or (shared.st_nlink == 1 and not os.path.islink(own)):
            return
        audit_hook.replace_shared_file(own, shared, shared.st_mode & 0o777 | 0o200, is_replaced, self.run_folder)

    def _last_step_in_the_run(self, path: str) -> "str | None":
        """Follows the program's own links, such as `last.pt`. Returns None for a file in a folder of `inputs`."""
        own = None
        while f"{os.path.realpath(os.path.dirname(path))}/".startswith(self.roots[1]):
            own = path
            if not os.path.islink(path):
                break
            path = os.path.join(os.path.dirname(path), os.readlink(path))
        return own


def start(manifest: "files.Manifest", run_folder: str) -> None:
    protected = manifest.ancestors if manifest.is_checked else []
    hook = CopyOnWrite(run_folder, [f"{manifest.storage}/runs/{run_id}" for run_id in protected])
    events = ("open", "os.chmod", "os.truncate", "sqlite3.connect", *audit_hook.FOLDER_CHANGES)
    audit_hook.add_hook(dict.fromkeys(events, hook.on_event))
