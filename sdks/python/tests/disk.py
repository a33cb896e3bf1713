"""A model of a disk that keeps only what was synced: a file's bytes, and a folder's names, as of its last sync.

Programs run on the real file system, and `programs/syncs.c` stops them at each sync. Between two syncs the model stands
still while the world learns more, so the worst moment to lose power is just before the next one: that is a `Cut`.
A real disk may also keep some of what was not synced, or tear a write. This one never does.
"""

import os
import signal
import socket
import threading
import uuid
from dataclasses import dataclass
from pathlib import Path

from stage import Stage

STORE = Path("disk/in/new/folders/ledger.db")


@dataclass
class Cut:
    """What a power cut leaves: the disk, and the notes of the world outside. A folder's contents are `None`."""

    moment: str
    files: dict[Path, bytes | None]

    def restore(self, folder):
        for path, contents in self.files.items():
            if contents is None:
                (folder / path).mkdir(parents=True)
            else:
                (folder / path).write_bytes(contents)
        stage = Stage(folder)
        stage.store = folder / STORE
        return stage


class Disk(Stage):
    """A stage whose store is on the model disk.

    Syncs of the paths that `ignores` picks have no effect. The first program to ask for one that `kills` picks dies.
    """

    def __init__(self, folder, shim):
        super().__init__(folder)
        self.store, self.root = folder / STORE, folder / STORE.parts[0]
        self.root.mkdir()
        self.ignores = lambda path: False
        self.kills = None
        self.cuts = []
        self.syncs = 0
        self._synced = {}
        self._root_inode = self._pin(self.root)

        name = uuid.uuid4().hex
        self._env = {"LD_PRELOAD": str(shim), "MODEL_DISK": name}
        listener = self.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(f"\0{name}")
        listener.listen()
        server = threading.Thread(target=self._serve, args=[listener])
        server.start()
        self.callback(server.join)
        self.callback(listener.shutdown, socket.SHUT_RDWR)

    def spawn(self, *args, **env):
        return super().spawn(*args, **self._env, **env)

    def cut(self, moment):
        files = dict(self._walk(self.root.relative_to(self.folder), self._root_inode))
        files |= {Path(notes.name): notes.read_bytes() for notes in self.folder.glob("*.jsonl")}
        self.cuts.append(Cut(moment, files))

    def _serve(self, listener):
        while True:
            try:
                program, _ = listener.accept()
            except OSError:
                return
            with program, program.makefile() as lines:
                pid, fd = lines.readline().split()
                self.syncs += 1
                if self.kills and self.kills(Path(f"/proc/{pid}/fd/{fd}").readlink()):
                    self.kills = None
                    os.kill(int(pid), signal.SIGKILL)
                else:
                    self._sync(Path(f"/proc/{pid}/fd/{fd}"))
                    program.sendall(b".")

    def _sync(self, opened):
        path = opened.readlink()
        self.cut(f"before sync {self.syncs}, of {path.name}")
        if self.ignores(path):
            return
        if opened.is_dir():
            self._synced[self._pin(opened)] = {child.name: self._pin(child) for child in opened.iterdir()}
        else:
            self._synced[self._pin(opened)] = opened.read_bytes()

    def _pin(self, path):
        """The path's inode. It is kept open, or a new file could get its number and inherit its synced bytes."""
        inode = path.stat().st_ino
        if inode not in self._synced:
            self.callback(os.close, os.open(path, os.O_PATH))
            self._synced[inode] = {} if path.is_dir() else b""
        return inode

    def _walk(self, path, inode):
        synced = self._synced[inode]
        if isinstance(synced, bytes):
            yield path, synced
        else:
            yield path, None
            for name, child in synced.items():
                yield from self._walk(path / name, child)
