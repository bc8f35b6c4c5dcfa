"""Where a budget's time has gone. Steps that overlap are charged once."""

MAX_NAMED_STEPS = 100

# What each kind of step is charged to, beside its own name.
_SHARES = {"model": "model", "tool": "tool", "retriever": "tool", "http": "tool"}


class _Meter:
    """Runs while at least one step holds it."""

    __slots__ = ("holders", "since", "total")

    def __init__(self) -> None:
        self.holders = 0
        self.since = self.total = 0.0

    def hold(self, change: int, now: float) -> None:
        self.total = self.read(now)
        self.since = max(self.since, now)
        self.holders += change

    def read(self, now: float) -> float:
        return self.total + max(0.0, now - self.since) if self.holders else self.total


class Ledger:
    def __init__(self, start: float) -> None:
        self._start = start
        self._any = _Meter()
        self._shares = {"model": _Meter(), "tool": _Meter()}
        self._steps: dict[tuple[str, str], _Meter] = {}

    def hold(self, kind: str, name: str, change: int, now: float) -> None:
        """Note that a step began (`change` is 1) or ended (-1)."""
        self._any.hold(change, now)
        if kind in _SHARES:
            self._shares[_SHARES[kind]].hold(change, now)
        key = kind, name
        if key not in self._steps and len(self._steps) >= MAX_NAMED_STEPS:
            key = kind, "other"
        if key not in self._steps:
            self._steps[key] = _Meter()
        self._steps[key].hold(change, now)

    def share_used(self, share: str, now: float) -> float:
        return self._shares[share].read(now)

    def in_progress(self) -> list[str]:
        return [" ".join(key) for key, meter in list(self._steps.items()) if meter.holders]

    def spent(self, now: float) -> dict[str, float]:
        """Seconds by step, longest first, with the time that no step accounts for."""
        spent = {" ".join(key): meter.read(now) for key, meter in list(self._steps.items())}
        spent["unaccounted"] = self.unaccounted(now)
        return dict(sorted(spent.items(), key=lambda entry: -entry[1]))

    def unaccounted(self, now: float) -> float:
        return max(0.0, now - self._start - self._any.read(now))
