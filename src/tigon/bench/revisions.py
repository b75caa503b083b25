"""Which commit a measurement belongs to. Git is only ever read."""

import dataclasses
import io
import subprocess
import zipfile
from datetime import datetime
from pathlib import Path

from tigon import __version__
from tigon.bench.results import FOLDER

PACKAGE = Path("src/tigon")  # within the repository
_RUNNING = Path(__file__).resolve().parents[1]


class GitError(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Revision:
    commit: str
    date: datetime | None = None
    dirty: bool = False


def running_revision(output: Path) -> Revision:
    """That of the checkout from which Tigon runs, or else its release. Results in `output` do not make it dirty."""
    root = _RUNNING.parents[1]
    if root / PACKAGE != _RUNNING or not (root / ".git").exists():  # an environment may lie in another's repository
        return Revision(f"v{__version__}")
    status = _git(root, "status", "--porcelain", "-z", "--untracked-files=all", "--no-renames")
    changed = [root / entry[3:].decode(errors="surrogateescape") for entry in status.split(b"\0") if entry]
    folders = (output.resolve(), root / FOLDER)
    dirty = any(path.suffix not in (".csv", ".partial") or path.parent not in folders for path in changed)
    return dataclasses.replace(resolve(root, "HEAD"), dirty=dirty)


def resolve(folder: Path, reference: str) -> Revision:
    """The commit that a branch, tag or hash names in the repository around `folder`."""
    _git(folder, "rev-parse", "--git-dir")
    try:
        commit = _git(folder, "rev-parse", "--verify", "--end-of-options", f"{reference}^{{commit}}").decode().strip()
    except GitError:
        raise GitError(f"{reference!r} names no commit in the repository at {folder}") from None
    date = _git(folder, "log", "-1", "--no-show-signature", "--format=%cI", commit, "--").decode().strip()
    return Revision(commit, datetime.fromisoformat(date))


def export_package(folder: Path, commit: str, destination: Path) -> None:
    """Unlike `git worktree add`, this runs no hook and leaves no entry in the repository, whatever becomes of us."""
    root = Path(_git(folder, "rev-parse", "--show-toplevel").decode(errors="surrogateescape").rstrip("\n"))
    if not _git(root, "ls-tree", commit, "--", PACKAGE.as_posix()):
        raise GitError(f"commit {commit[:12]} of the repository at {root} has no {PACKAGE}")
    packed = _git(root, "archive", "--format=zip", f"{commit}:{PACKAGE.as_posix()}")
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        archive.extractall(destination)


def _git(folder: Path, *words: str) -> bytes:
    try:
        run = subprocess.run(["git", "--no-optional-locks", "-C", folder, *words], capture_output=True)
    except OSError as error:
        raise GitError(f"git cannot be run: {error.strerror}") from None
    if run.returncode:
        raise GitError(f"git {words[0]} failed in {folder}: {run.stderr.decode(errors='replace').strip()}")
    return run.stdout
