"""Manages a job's working folder. The script runs `python _hpckit_tree.py start|check|tidy MANIFEST RUN_FOLDER`.

`start` fills the folder from the manifest, `check` finds out whether the result can be trusted, and `tidy` frees the
space that unchanged copies take. This file runs in a Python that may be 3.6 and has no hpckit.
"""

import json
import os
import signal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import NoReturn

    from hpckit.standalone import git_folders
    from hpckit.standalone import manifest as files
    from hpckit.standalone.earlier_outputs import Conflict, EarlierOutputs, Overwritten
    from hpckit.standalone.taken import FILE, FOLDER, REMOVED, Entry, Taken
else:
    import _hpckit_git_folders as git_folders
    import _hpckit_manifest as files
    from _hpckit_earlier_outputs import Conflict, EarlierOutputs, Overwritten
    from _hpckit_taken import FILE, FOLDER, REMOVED, Entry, Taken

_MAX_TIDY_SECONDS = 120
_SPARE_SECONDS = 30  # `tidy` ends this long before the job's time limit.


class WorkTree:
    def __init__(self, manifest: "files.Manifest", run_folder: str) -> None:
        self.manifest = manifest
        self.run_folder = run_folder
        self.root = f"{run_folder}/work"
        self.draft = f"{run_folder}/hpckit-copy"
        self.copy_budget = files.CopyBudget()

    def start(self) -> None:
        if not os.path.isdir(self.draft) or os.listdir(self.draft):
            _remove(self.draft)  # An earlier attempt may have died while it was copying.
            os.mkdir(self.draft)
        self._check_live_files()
        if os.path.isdir(self.root):
            self._restore()
            os.rmdir(self.draft)
        else:
            self._fill()
            os.rename(self.draft, self.root)
        self._write_dotenv()
        self._make_git_folders()
        self._link_python_startup()
        _remove(f"{self.run_folder}/{files.CHANGED_NAME}")

    def _make_git_folders(self) -> None:
        manifest = self.manifest
        stored = f"{manifest.storage}/git/{manifest.git}"
        try:
            if manifest.git:
                git_folders.make_git_folders(stored, self.root, manifest.git_ignored)
        except FileNotFoundError:
            _refuse_to_start(
                f"the copy of its git history is gone from storage ({stored}), perhaps because of a purge",
                "Submit again from the project.",
            )
        if ".git" in manifest.git_folders:
            git_folders.hide_outer_repository(self.root, f"{manifest.storage}/runs")

    def _link_python_startup(self) -> None:
        for path in self.manifest.startup_links:
            link = f"{self.root}/{path}"
            if os.path.islink(link):
                os.unlink(link)
            if os.path.isdir(os.path.dirname(link)) and not os.path.exists(link):
                os.symlink(f"{os.path.dirname(os.path.abspath(__file__))}/sitecustomize.py", link)

    def _check_live_files(self) -> None:
        manifest = self.manifest
        if not (manifest.is_checked and manifest.live):
            return
        changes = manifest.live_changes(manifest.accepted_periods(self.run_folder, with_last_attempt=False))
        if changes and not os.path.isdir(manifest.project):
            _refuse_to_start(
                f"the project {manifest.project} was moved or removed, and {changes[0]} with it",
                "Move it back, or submit again from its new place.",
            )
        if changes:
            _refuse_to_start(
                f"{_listed(changes)} since it was submitted",
                "Submit again to use the files as they are now, or rerun with --no-check.",
            )

    def _paths(self) -> "list[str]":
        """The smallest stored files come first, so that as many as possible are the job's own."""
        stored = self.manifest.stored
        return list(self.manifest.frozen) + sorted(stored, key=lambda path: stored[path][1])

    def _fill(self) -> None:
        for folder in self.manifest.folders:
            os.mkdir(f"{self.draft}/{folder}")
        for path in self._paths():
            self._copy_or_link(path, f"{self.draft}/{path}")
        for path, target in self.manifest.links.items():
            os.symlink(target, f"{self.draft}/{path}")
        if self.manifest.takes_outputs:
            self._take_earlier_outputs()

    def _restore(self) -> None:
        """For a later attempt, this restores what `tidy` linked or a purge removed. The program's files stay."""
        removed, taken = files.read_changed(self.run_folder) or set(), Taken.load(self.run_folder)
        removed.update(map(_as_written, self._removed_by_the_program([f"work/{path}" for path in self._paths()])))
        for path in self._removed_by_the_program(list(taken.entries)):
            taken.entries[path] = Entry(_run_id(), REMOVED, None)
        usable = {""}  # If the program has replaced a folder with a link, nothing is written there.
        for folder in self.manifest.folders:
            job_path = f"{self.root}/{folder}"
            if os.path.dirname(folder) in usable:
                if self._is_link_to_the_original(folder):
                    os.unlink(job_path)
                if not os.path.lexists(job_path):
                    os.mkdir(job_path)
                if os.path.isdir(job_path) and not os.path.islink(job_path):
                    usable.add(folder)
        try:
            taken.restore(f"{self.draft}/file")
        except FileNotFoundError as error:
            _refuse_to_start(f"{error.filename}, which it took from an earlier run, is gone", "Submit both runs again.")
        if taken.entries:
            taken.save(self.run_folder)
        for path in self._paths():
            if f"work/{path}" in taken.entries:
                continue
            if os.path.dirname(path) in usable and self._needs_new_copy(path, path in removed):
                self._copy_or_link(path, f"{self.draft}/file")
                os.rename(f"{self.draft}/file", f"{self.root}/{path}")
                _remove(f"{self.draft}/file")  # rename() leaves it if both names are links to one file.
        for path, target in self.manifest.links.items():
            if os.path.dirname(path) in usable and not os.path.lexists(f"{self.root}/{path}"):
                os.symlink(target, f"{self.root}/{path}")

    def _removed_by_the_program(self, paths: "list[str]") -> "list[str]":
        """An attempt that is requeued leaves no list of them. But a purge would have come after that attempt."""
        # An attempt ends no later than the next one starts, and that time is rounded down.
        periods = [(start, end + 1) for start, end in files.running_periods(self.run_folder)[:-1]]
        gone = (path for path in paths if periods and not os.path.lexists(f"{self.run_folder}/{path}"))
        return [path for path in gone if files.has_changed_during(f"{self.run_folder}/{path}", periods)]

    def _needs_new_copy(self, path: str, was_removed: bool) -> bool:
        job_path = f"{self.root}/{path}"
        try:
            is_writable = os.stat(job_path).st_mode & 0o200
        except OSError:
            return not was_removed
        if path in self.manifest.stored and self._is_link_to_the_original(path):
            return True
        return not is_writable and self.manifest.is_as_submitted(path, job_path)

    def _is_link_to_the_original(self, path: str) -> bool:
        """hpckit 0.4 gave a job links into the project instead of copies of its data."""
        job_path = f"{self.root}/{path}"
        return os.path.islink(job_path) and os.readlink(job_path) == f"{self.manifest.project}/{path}"

    def _copy_or_link(self, path: str, target: str) -> None:
        manifest, source = self.manifest, self.manifest.source(path)
        key, size = (manifest.frozen.get(path) or manifest.stored[path])[:2]
        mode, modified = files.mode_in(key) | 0o200, manifest.time_of_copy(path)
        try:
            if path in manifest.frozen or self.copy_budget.allows(size):
                is_intact = files.copy_and_hash(source, target, mode, None, modified) == files.hash_in(key)
            else:
                is_intact = manifest.is_stored_whole(path)
                if not files.reflink(source, target, mode):
                    files.link(source, target)
                elif modified:
                    os.utime(target, (modified, modified))
        except FileNotFoundError:
            _refuse_to_start(
                f"the copy of {path} is gone from storage ({source}), perhaps because of a purge",
                "Submit again from the project.",
            )
        if not is_intact:
            os.utime(source)  # The new time makes the next submit check the file, and replace it.
            _refuse_to_start(f"the copy of {path} on storage was edited ({source})", "Submit again from the project.")

    def _take_earlier_outputs(self) -> None:
        earlier = _read_earlier_outputs()
        taken = Taken(self.run_folder)
        taken.authors = earlier.authors
        taken.entries = {path: offer.entry for path, offer in earlier.offers.items()}
        for path in taken.in_order():
            self._refuse_lost_edit(earlier, path)
            self._take(taken, path, earlier.offers[path].source)
        left_out = [_as_written(path) for path in earlier.left_out()]
        if left_out:
            hint = "HPCKIT_AFTER_FILE has the folder of each trial."
            sys.stderr.write(f"hpckit: the job does not get {_listed(left_out)}, in which the trials differ. {hint}\n")
        for path in self.manifest.expected:
            place = f"work/{os.path.dirname(path) or path}"
            if self.manifest.is_checked and not any(files.is_under(other, [place]) for other in taken.entries):
                _refuse_to_start(
                    f"the program reads {path}, which is ignored by git, and no run that it waited for wrote it",
                    "List it under `inputs` if the job needs your file, or else under `outputs`. Then submit again.",
                )
        taken.save(self.run_folder)

    def _refuse_lost_edit(self, earlier: "EarlierOutputs", path: str) -> None:
        """If both the user and an earlier run have edited a file of code, neither version may win unnoticed."""
        (author, kind, _), source = earlier.offers[path]
        inner = _as_written(path)
        if not (self.manifest.is_checked and kind == FILE and inner.endswith(files.CODE_SUFFIXES)):
            return
        own, theirs = self.manifest.frozen.get(inner), earlier.manifest_of(author).frozen.get(inner)
        if own and theirs and own[0] != theirs[0] and not self.manifest.has_content(inner, source):
            _refuse_to_start(
                f"{author} changed {inner}, and that file was also edited in the project after its submit",
                f"Submit both again. If the job is to use the file of {author}, list it under `outputs`.",
            )

    def _take(self, taken: "Taken", path: str, source: str) -> None:
        entry, target = taken.entries[path], f"{self.run_folder}/{path}"
        if path.startswith("work/"):
            inner = _as_written(path)
            target = f"{self.draft}/{inner}"
            if files.is_under(inner if entry.kind == FOLDER else os.path.dirname(inner), list(self.manifest.links)):
                if entry.kind == REMOVED:
                    return
                _refuse_to_start(
                    f"{entry.author} wrote {inner} in its own folder, and this job reads that place in the project",
                    "List the folder under `inputs` for both runs, or for neither.",
                )
        is_folder = os.path.isdir(target) and not os.path.islink(target)
        if is_folder and entry.kind in (FOLDER, REMOVED):
            return
        _remove(target)
        if entry.kind != REMOVED:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            taken.place(path, source, target)

    def _write_dotenv(self) -> None:
        """The files are kept outside the run's folder, because people share that. The script removes them later."""
        if not self.manifest.dotenv:
            return
        import base64

        if files.DOTENV_VARIABLE not in os.environ:
            _refuse_to_start("the content of .env did not reach it", "Set site.secrets to file in the config.")
        texts = json.loads(base64.b64decode(os.environ[files.DOTENV_VARIABLE]))
        folder = f"{self.manifest.storage}/secrets"
        os.makedirs(folder, 0o700, exist_ok=True)
        for number, (path, text) in enumerate(sorted(texts.items())):
            private, link = f"{folder}/{_run_id()}.env.{number}", f"{self.root}/{path}"
            _remove(private)
            with open(os.open(private, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(text.encode("latin-1"))
            if os.path.islink(link):
                os.unlink(link)
            if os.path.isdir(os.path.dirname(link)) and not os.path.exists(link):
                os.symlink(private, link)

    def check(self) -> None:
        """Exits with an error if the result cannot be trusted. The script calls this if the program has succeeded."""
        manifest = self.manifest
        if not manifest.is_checked:
            return
        changes = manifest.live_changes(with_inputs=False)
        for path in manifest.stored:
            is_shared = files.is_same_file(f"{self.root}/{path}", manifest.source(path))
            if is_shared and not manifest.is_stored_whole(path):
                changes.append(f"the copy of {path} on storage has changed")
        changes += [f"{path} has changed" for path in Taken.load(self.run_folder).check_originals(_run_id())]
        if changes:
            _fail(
                f"the result cannot be trusted, because {_listed(changes)} while the job ran",
                "If the job writes to it, list it under `inputs` or `outputs`. Then submit again.",
            )
        missed = [path for path in self._missed() if not os.path.lexists(f"{self.root}/{path}")]
        if missed:
            _fail(
                f"the result cannot be trusted, because the program looked for {_listed(missed)}, which is in the "
                "project but is ignored by git",
                "List it under `inputs` if the job needs it, or else under `outputs`. Then submit again.",
            )

    def _missed(self) -> "list[str]":
        try:
            with open(f"{self.run_folder}/{files.MISSED_NAME}") as file:
                return sorted({json.loads(line) for line in file})
        except FileNotFoundError:
            return []

    def tidy(self) -> None:
        """Replaces each copy that the job left unchanged by a hard link, so that a file is stored once."""
        if os.path.exists(self.draft) or os.path.exists(f"{self.run_folder}/{files.CHANGED_NAME}"):
            return  # This attempt did not start, so a missing file does not mean that the program removed it.
        _exit_before_the_time_limit()
        manifest, unchanged, copies = self.manifest, set(), []
        taken = Taken.load(self.run_folder)
        for path, entry in self._manifest_entries():
            source = manifest.source(path)
            if f"work/{path}" in taken.entries:  # The job did not start with the frozen file.
                continue
            if entry.is_symlink():
                if os.readlink(entry.path) == source:
                    unchanged.add(path)
            elif path in manifest.stored and files.is_same_file(entry.path, source):
                unchanged.add(path)
            elif entry.is_file() and manifest.is_untouched_copy(path, entry.path):
                unchanged.add(path)
                copies.append(path)
        with open(self.draft + ".tmp", "w") as file:
            json.dump([path for path in self._paths() if path not in unchanged], file)
        os.rename(self.draft + ".tmp", f"{self.run_folder}/{files.CHANGED_NAME}")
        if taken.entries:
            taken.check_originals(_run_id())  # `check` is not called if the program has failed.
            taken.forget_changed(_run_id())
            taken.save(self.run_folder)
            taken.tidy(self.draft + ".tmp")
        for path in manifest.git_folders:
            if not git_folders.has_own_objects(f"{self.root}/{path}"):
                _remove(f"{self.root}/{path}")
        for path in manifest.startup_links:
            if os.path.islink(f"{self.root}/{path}"):
                os.unlink(f"{self.root}/{path}")
        for path in copies:
            os.link(manifest.source(path), self.draft + ".tmp")
            os.rename(self.draft + ".tmp", f"{self.root}/{path}")

    def _manifest_entries(self) -> "Iterator[tuple[str, os.DirEntry[str]]]":
        """Yields the job's entries at the paths of frozen and stored files. It follows no link to a folder."""
        folders = set(self.manifest.folders)
        waiting = [""]
        while waiting:
            prefix = waiting.pop()
            for entry in files.sorted_entries(f"{self.root}/{prefix}"):
                path = prefix + entry.name
                if path in folders and entry.is_dir(follow_symlinks=False):
                    waiting.append(f"{path}/")
                elif self.manifest.entry(path):
                    yield path, entry


def _exit_before_the_time_limit() -> None:
    """A job that reached its time limit here would count as failed. Slurm is asked only if `tidy` takes a while."""

    def set_deadline(*_: object) -> None:
        signal.signal(signal.SIGALRM, lambda *_: sys.exit())
        signal.alarm(3)  # This limits how long squeue may take.
        seconds = min(_MAX_TIDY_SECONDS, _seconds_left() - _SPARE_SECONDS)
        if seconds < 1:
            sys.exit()
        signal.alarm(seconds)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    signal.signal(signal.SIGALRM, set_deadline)
    signal.alarm(1)


def _seconds_left() -> int:
    if "SLURM_CLUSTER_NAME" not in os.environ:
        return _MAX_TIDY_SECONDS + _SPARE_SECONDS  # The local backend applies the limit only to the program.
    import subprocess

    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    command = ["squeue", "-h", "-j", os.environ["SLURM_JOB_ID"], "-o", "%L"]
    left = subprocess.check_output(command, env=environment).decode().partition("\n")[0].strip()
    if left == "UNLIMITED" or left.count(":") == 2:  # an hour or more
        return _MAX_TIDY_SECONDS + _SPARE_SECONDS
    minutes, seconds = left.split(":")
    return int(minutes) * 60 + int(seconds)


def _read_earlier_outputs() -> "EarlierOutputs":
    try:
        with open(os.environ["HPCKIT_AFTER_FILE"]) as file:
            return EarlierOutputs(json.load(file))
    except Conflict as conflict:
        first, second, path = conflict.args
        _refuse_to_start(
            f"{first} and {second} wrote different files at {_as_written(path)}",
            "Have them write to different paths, or wait for only one of them.",
        )
    except Overwritten as overwritten:
        cause, marker = overwritten.args
        _refuse_to_start(cause, f"Repeat the run that wrote that file. To use the file as it is, remove {marker}.")
    except (OSError, ValueError) as error:
        _refuse_to_start(f"the files of a run that it waited for are gone or damaged ({error})", "Submit both again.")


def _run_id() -> str:
    return os.environ["HPCKIT_RUN_ID"]


def _as_written(path: str) -> str:
    """Turns a path in the run's folder into the path that the program knows."""
    return path[len("work/") :] if path.startswith("work/") else f"$HPCKIT_RUN_DIR/{path}"


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        import shutil

        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def _listed(words: "list[str]") -> str:
    return ", ".join(words[:5]) + (f" and {len(words) - 5} more" if len(words) > 5 else "")


def _refuse_to_start(cause: str, fix: str) -> "NoReturn":
    _fail(f"the job did not start, because {cause}", fix)


def _fail(what: str, fix: str) -> "NoReturn":
    sys.exit(f"hpckit: {what}.\nhpckit: {fix}")


def main() -> None:
    step, manifest_file, run_folder = sys.argv[1:]
    try:
        manifest = files.Manifest.load(manifest_file)
    except (OSError, ValueError):
        _refuse_to_start(f"its manifest {manifest_file} is gone or damaged", "Submit again from the project.")
    tree = WorkTree(manifest, run_folder)
    try:
        {"start": tree.start, "check": tree.check, "tidy": tree.tidy}[step]()
    except OSError as error:
        sys.exit(f"hpckit: {error}")
    finally:
        _remove(tree.draft + ".tmp")


if __name__ == "__main__":
    main()
