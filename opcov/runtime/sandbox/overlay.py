"""A mount namespace in which the whole file tree is copy-on-write.

Building it changes the calling process for good, so only a process made for that calls `build`.
"""

import contextlib
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from opcov.runtime.sandbox import syscalls
from opcov.runtime.sandbox.syscalls import MS_BIND, MS_REC, call
from opcov.runtime.sandbox.working_copy import SMALL_BYTES, worth_copying

_ROOT = Path("/")
_KERNELS_OWN = (Path("/proc"), Path("/sys"), Path("/dev"))
_SHARED_MEMORY = Path("/dev/shm")
# The best first. Only the system's own root may have redirect_dir, without which a folder that
# exists cannot be renamed. With volatile nothing waits for the disk; kernels before 5.10 lack it.
_OPTIONS = ("redirect_dir=on,metacopy=on,volatile", "userxattr,volatile", "redirect_dir=on")


def build(store: Path, shared: Collection[Path], places: Sequence[Path]) -> None:
    """Move this process into a new namespace, whose changes go to the empty folder `store`.

    Writes beneath `shared` are real. `places` are the folders in which writes are to be expected,
    with the working folder first. All paths are resolved.
    """
    seeds = list[Path]()
    try:
        call("unshare", syscalls.CLONE_NEWNS)
    except PermissionError:
        seeds = _foreign(places, shared)
        _enter_user_namespace()
    call("mount", None, _ROOT, None, MS_REC | syscalls.MS_PRIVATE, None)
    mounts = _mount_points()
    if (options := _working_options(store)) is None:
        # NFS and overlayfs itself cannot hold the changes.
        call("mount", "tmpfs", store, "tmpfs", 0, "mode=700")
        options = _working_options(store)
    if options is None:
        raise OSError(0, "overlayfs does not mount")

    view = _View(store, options, mounts, seeds)
    view.root.mkdir()
    call("mount", view.root, view.root, None, MS_BIND, None)
    view.mirror(_ROOT)
    for path in _KERNELS_OWN:
        view.at(path).mkdir(exist_ok=True)
        call("mount", path, view.at(path), None, MS_BIND | MS_REC, None)
    if _SHARED_MEMORY.resolve() == _SHARED_MEMORY and _SHARED_MEMORY.is_dir():
        # What was bound with /dev is the real one, and must not show if the overlay fails.
        call("mount", "tmpfs", view.at(_SHARED_MEMORY), "tmpfs", 0, None)
        view.mirror(_SHARED_MEMORY)
    for path in shared:
        call("mount", path, view.at(path), None, MS_BIND, None)
    os.chdir(view.root)
    call("pivot_root", ".", ".")
    call("umount2", ".", syscalls.MNT_DETACH)
    os.chdir(places[0])


def _enter_user_namespace() -> None:
    user, group = os.geteuid(), os.getegid()
    call("unshare", syscalls.CLONE_NEWUSER | syscalls.CLONE_NEWNS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def _foreign(places: Sequence[Path], shared: Collection[Path]) -> list[Path]:
    """What to copy up beforehand, parents first.

    A user namespace knows one user and one group, and overlayfs cannot copy up what belongs to any
    other, nor anything beneath it.
    """
    own = (os.geteuid(), os.getegid())
    found = [
        path
        for path in worth_copying(places[0], shared)
        if ((stat := path.stat()).st_uid, stat.st_gid) != own
    ]
    return sorted({each for path in (*places, *found) for each in (path, *path.parents)})


def _mount_points() -> set[Path]:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    escaped = (line.split(b" ")[4] for line in lines)
    names = (re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), e) for e in escaped)
    return {Path(os.fsdecode(name)) for name in names}


def _working_options(store: Path) -> str | None:
    for options in _OPTIONS:
        layer = Path(tempfile.mkdtemp(dir=store))
        for name in ("lower", "upper"):
            (layer / name).mkdir()
        with contextlib.suppress(OSError):
            _mount_overlay(layer / "lower", layer, layer / "lower", options)
            try:
                # Some faults only make the mount read-only.
                (layer / "lower" / "written").touch()
            finally:
                call("umount2", layer / "lower", 0)
            # Older kernels refuse changes that lie beneath the folder which they cover.
            outer = Path(tempfile.mkdtemp(dir=layer))
            (outer / "upper").mkdir()
            if not os.path.ismount(store):
                _mount_overlay(layer, outer, layer / "lower", options)
                call("umount2", layer / "lower", 0)
            return options
    return None


def _mount_overlay(lower: Path, layer: Path, target: Path, options: str) -> None:
    """No path goes into the options, where a comma or a colon would end it."""
    os.chdir(layer)
    os.mkdir("work")
    descriptor = os.open(lower, os.O_PATH)
    try:
        folders = f"lowerdir=/proc/self/fd/{descriptor},upperdir=upper,workdir=work"
        call("mount", "overlay", target, "overlay", 0, f"{folders},index=off,{options}")
    finally:
        os.close(descriptor)
    # It is made with no permissions, so nothing could clear it away after a kill.
    os.chmod("work/work", 0o700)


class _View:
    """`seeds` are to be copied up beforehand. There are some only in a user namespace."""

    def __init__(self, store: Path, options: str, mounts: set[Path], seeds: list[Path]) -> None:
        self.root = store / "root"
        self._layers = (store / str(number) for number in itertools.count())
        self._options, self._mounts, self._seeds = options, mounts, seeds

    def at(self, path: Path) -> Path:
        return self.root / path.relative_to(_ROOT)

    def mirror(self, path: Path) -> None:
        """Show `path` and the mounts beneath it. Whatever fails here is absent, never writable."""
        if path in _KERNELS_OWN or not os.access(path, os.F_OK):
            return
        if not path.is_dir():
            self._mirror_file(path)
            return
        self.at(path).mkdir(exist_ok=True)
        beneath = {mount for mount in self._mounts if path in mount.parents}
        # The overlay would be refused, but only after the seeds had been copied for it.
        if beneath and self._seeds:
            self._mirror_entries(path, beneath)
            return
        try:
            self._overlay(path)
        except OSError:
            if beneath:
                self._mirror_entries(path, beneath)
            else:
                self._bind_read_only(path)
            return
        for mount in sorted(each for each in beneath if beneath.isdisjoint(each.parents)):
            with contextlib.suppress(OSError):
                self.mirror(mount)

    def _mirror_entries(self, folder: Path, beneath: set[Path]) -> None:
        """A user namespace may not overlay a folder that has mounts beneath it."""
        # A folder that cannot be listed may still be passed through.
        ways = (each for path in (*beneath, *self._seeds) for each in (path, *path.parents))
        entries = {each for each in ways if each.parent == folder != each}
        with contextlib.suppress(OSError):
            entries.update(folder.iterdir())
        for entry in entries:
            with contextlib.suppress(OSError):
                if entry.is_symlink():
                    self.at(entry).symlink_to(entry.readlink())
                else:
                    self.mirror(entry)

    def _mirror_file(self, path: Path) -> None:
        """Only a folder can be overlaid."""
        target = self.at(path)
        if not path.is_file():
            return
        if path.stat().st_size <= SMALL_BYTES:
            target.unlink(missing_ok=True)
            shutil.copy2(path, target)
        else:
            if not target.exists():
                target.touch()
            self._bind_read_only(path)

    def _overlay(self, folder: Path) -> None:
        layer = next(self._layers)
        for path in (folder, *(seed for seed in self._seeds if folder in seed.parents)):
            copy = layer / "upper" / path.relative_to(folder)
            if path.is_dir():
                copy.mkdir(parents=True)
                copy.chmod(path.stat().st_mode | 0o700)
            else:
                shutil.copy2(path, copy)
        _mount_overlay(folder, layer, self.at(folder), self._options)

    def _bind_read_only(self, path: Path) -> None:
        target = self.at(path)
        # A user namespace may not drop these. They have the same values as flags of `mount`.
        kept = os.statvfs(path).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
        call("mount", path, target, None, MS_BIND, None)
        try:
            flags = syscalls.MS_REMOUNT | MS_BIND | syscalls.MS_RDONLY | kept
            call("mount", None, target, None, flags, None)
        except OSError:
            call("umount2", target, syscalls.MNT_DETACH)
            raise
