"""The private directory in which the processes of one server meet.

It is named after the server's first process, so it outlasts any worker and a new server gets a new
one. It holds a record for each live process, a ledger with the sum of the dead ones, and a claim
while one of them has the port.
"""

import fcntl
import os
import stat
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from llmtrace._serve import lineage, record
from llmtrace._serve.snapshot import Snapshot, merge, remains

# `llmtrace run` names the directory for every process of its command.
RUN_VARIABLE = "_LLMTRACE_RUN_DIRECTORY"

_CLAIM_SECONDS = 15
_LOCK_SECONDS = 5
_ABANDONED_SECONDS = 24 * 3600


class _Ledger(msgspec.Struct):
    dead: Snapshot = msgspec.field(default_factory=Snapshot)
    admitted: dict[str, set[str]] = {}
    # Records that are in `dead` already, in case whoever added them died before deleting them.
    counted: list[str] = []


class Group:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def find(cls) -> "Group":
        """The group of this process. Raises OSError if there is nowhere to write."""
        if given := os.environ.get(RUN_VARIABLE):
            return cls(Path(given))
        first = lineage.name(lineage.supervisor() or os.getpid())
        # Processes that were told to listen in different places are scraped apart.
        listen = _digest(os.environ.get("LLMTRACE_LISTEN", ""))
        for group in _all_groups():
            if group._is_visible() and not group._is_running():
                group.remove()
            elif f"-{listen}-" in group.path.name and first in group._members().values():
                return group  # The supervisor is itself a worker.
            elif _age(group.path) > _ABANDONED_SECONDS and not group._is_visible():
                group.remove()
        return cls.create(f"{listen}-{first}")

    @classmethod
    def create(cls, name: str) -> "Group":
        """`name` ends with a hyphen and the first process."""
        failure = OSError()
        for base in _bases():
            group = cls(base / f"{_local_prefix()}{name}")
            try:
                group._make()
                return group
            except OSError as error:
                failure = error
        raise failure

    def add_record(self) -> record.Record:
        self._make()
        name = f"{lineage.name(os.getpid())}.{time.time_ns()}.record"
        return record.Record(self.path / name)

    def read(self, own: dict[str, Snapshot]) -> Snapshot:
        """Every process, dead or alive. `own` stands in for the records that it names."""
        with self._settled() as (ledger, live):
            parts = [own.get(name) or record.read(self.path / name) for name in live]
            admitted = sum(map(len, ledger.admitted.values()))
            merged = merge([ledger.dead, *parts], ledger.admitted)
            if sum(map(len, ledger.admitted.values())) > admitted:
                self._save(ledger)
        return merged

    def tidy(self) -> None:
        """Keep the directory small, and recent in the eyes of whatever cleans /tmp."""
        os.utime(self.path)
        if len(self._live()) < len(self._members()):
            with self._settled():
                pass

    def ends_with_us(self) -> bool:
        return not self._is_running(but_for=lineage.name(os.getpid()))

    def remove(self) -> None:
        with suppress(OSError):
            for name in os.listdir(self.path):
                os.unlink(self.path / name)
            self.path.rmdir()

    def claim(self, address: tuple[str, int]) -> None:
        """Keep other servers from taking the port while it passes from one worker to the next."""
        with suppress(OSError):
            self._claim_path(address).touch(0o600)

    def has_claim(self, address: tuple[str, int]) -> bool:
        return _age(self._claim_path(address)) < _CLAIM_SECONDS

    def may_take(self, address: tuple[str, int]) -> bool:
        return self.has_claim(address) or not any(
            group.has_claim(address) and group._is_visible() and group._is_running()
            for group in _all_groups()
        )

    def is_first_to(self, deed: str) -> bool:
        """True once in the life of the server."""
        with suppress(OSError):
            (self.path / deed).touch(0o600, exist_ok=False)
            return True
        return not os.path.exists(self.path / deed)

    def is_led_by_us(self) -> bool:
        return self.path.name.endswith(f"-{lineage.name(os.getpid())}")

    def _claim_path(self, address: tuple[str, int]) -> Path:
        return self.path / f"claim-{_digest(repr(address))}"

    def _make(self) -> None:
        with suppress(FileExistsError):
            self.path.mkdir(0o700)
        if not _is_private(self.path):
            raise PermissionError(f"{self.path} is not a private directory of this user")

    def _members(self) -> dict[str, str]:
        """Each record's name, and its process."""
        try:
            names = sorted(os.listdir(self.path))
        except FileNotFoundError:
            return {}
        return {name: name.split(".")[0] for name in names if name.endswith(".record")}

    def _live(self, members: dict[str, str] | None = None) -> list[str]:
        # A process that has replaced its program has two records, and only the later is in use.
        members = self._members() if members is None else members
        latest = {process: name for name, process in members.items()}
        return [name for process, name in latest.items() if lineage.is_alive(process)]

    def _is_visible(self) -> bool:
        return self.path.name.startswith(_local_prefix())

    def _is_running(self, but_for: str = "") -> bool:
        processes = [self.path.name.rpartition("-")[2], *self._members().values()]
        return any(lineage.is_alive(process) for process in processes if process != but_for)

    @contextmanager
    def _settled(self) -> Iterator[tuple[_Ledger, list[str]]]:
        """Under the lock: the ledger with every dead process in it, and the live records."""
        with self._locked():
            ledger = self._load()
            members = self._members()
            live = self._live(members)
            if dead := [name for name in members if name not in live]:
                new = (self.path / name for name in dead if name not in ledger.counted)
                parts = [ledger.dead, *(remains(record.read(path)) for path in new)]
                ledger = _Ledger(merge(parts, ledger.admitted), ledger.admitted, dead)
                if self._save(ledger):
                    for name in dead:
                        os.unlink(self.path / name)
            yield ledger, live

    @contextmanager
    def _locked(self) -> Iterator[None]:
        if not _is_private(self.path):
            raise FileNotFoundError(f"{self.path} is gone, or belongs to another user")
        descriptor = os.open(self.path, os.O_RDONLY)
        deadline = time.monotonic() + _LOCK_SECONDS
        try:
            # Polled, so that a stopped process cannot hang us, nor a wait block other greenlets.
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if time.monotonic() > deadline:
                    raise TimeoutError(f"another process keeps {self.path} locked")
                time.sleep(0.005)
            yield
        finally:
            # Closing alone would leave the lock with a child that was forked meanwhile.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)

    def _load(self) -> _Ledger:
        try:
            return msgspec.msgpack.decode((self.path / "ledger").read_bytes(), type=_Ledger)
        except (FileNotFoundError, msgspec.DecodeError):
            return _Ledger()

    def _save(self, ledger: _Ledger) -> bool:
        """False on a full disk. The dead records then stay, and are read again next time."""
        draft = self.path / "draft"
        try:
            draft.touch(0o600)
            draft.write_bytes(msgspec.msgpack.encode(ledger))
            draft.replace(self.path / "ledger")
        except OSError:
            return False
        return True


def _bases() -> list[Path]:
    # A container with a read-only root still has /dev/shm.
    return [Path(os.environ.get("TMPDIR") or "/tmp").absolute(), Path("/dev/shm")]


def _local_prefix() -> str:
    return f"llmtrace-{os.geteuid()}-{_digest(lineage.namespace())}-"


def _all_groups() -> Iterator[Group]:
    pattern = f"llmtrace-{os.geteuid()}-{'?' * 8}-*-[0-9]*_*[0-9]"
    for base in _bases():
        with suppress(OSError):
            yield from (Group(path) for path in base.glob(pattern) if _is_private(path))


def _is_private(path: Path) -> bool:
    try:
        found = path.lstat()
    except OSError:
        return False
    is_ours = stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()
    return is_ours and not found.st_mode & 0o077


def _age(path: Path) -> float:
    try:
        return time.time() - path.stat().st_mtime
    except OSError:
        return float("inf")


def _digest(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"
