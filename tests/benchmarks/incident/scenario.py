"""What every set-up meets: the arrivals, the latencies and the faults.

Times here are the incident's own seconds. Multiplied by `Scenario.scale`, they are wall time.
"""

import json
import os
from dataclasses import asdict, dataclass
from itertools import accumulate
from math import log
from random import Random
from statistics import NormalDist

STEPS = ("plan", "search", "reason", "lookup", "answer")
TOOLS = ("search", "lookup")
WORDS = 4
# It takes each process through its lazy imports. It meets no fault, and is not scored.
WARM_UP_TASK = -1

NORMAL_TASKS_PER_SECOND = 2.0
MODEL_P50_P99 = 2.0, 6.0
TOOL_P50_P99 = 0.5, 3.0
MODEL_FAULTS = {"stall": 0.02, "drop": 0.01, "429": 0.01, "503": 0.01}
TOOL_FAULTS = {"hang": 0.03}

_VARIABLE = "INCIDENT_SCENARIO"


@dataclass(frozen=True)
class Scenario:
    seed: int = 1
    tasks: int = 1000
    scale: float = 0.5
    load: float = 1.0
    first_token_share: float = 0.4
    slots: int = 48

    def as_environment(self):
        return {_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def from_environment(cls):
        return cls(**json.loads(os.environ[_VARIABLE]))

    def arrivals(self):
        """Poisson: users do not wait for each other, so a slow service gets no relief."""
        random, rate = Random(self.seed), NORMAL_TASKS_PER_SECOND * self.load
        return list(accumulate(random.expovariate(rate) for _ in range(self.tasks)))

    def luck(self, task, step, attempt):
        """The seconds that a request takes on an idle provider, and its fault or None."""
        if task == WARM_UP_TASK:
            return 0.0, None
        random = Random(f"{self.seed}/{task}/{step}/{attempt}")
        p50, p99 = TOOL_P50_P99 if step in TOOLS else MODEL_P50_P99
        faults = TOOL_FAULTS if step in TOOLS else MODEL_FAULTS
        seconds = random.lognormvariate(log(p50), log(p99 / p50) / NormalDist().inv_cdf(0.99))
        (fault,) = random.choices([*faults, None], [*faults.values(), 1 - sum(faults.values())])
        return seconds, fault


def words(task, step):
    """The chunks of a step's right result."""
    return [f"{step}-{task}-{number} " for number in range(WORDS)]


def whole_answer(task):
    return ["".join(words(task, step)) for step in STEPS]
