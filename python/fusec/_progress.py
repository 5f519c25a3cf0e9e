"""A line on stderr that follows a run. It only uses carriage returns, which notebooks know too."""

import datetime
import math
import sys
import time

from fusec import _core

SECONDS_BEFORE = 2.0
SECONDS_BETWEEN = 0.25


class ProgressLine:
    def __init__(self, run: _core.Run, wanted: bool | None) -> None:
        self.run, self.start, self.width = run, time.monotonic(), 0
        self.first = run.steps_done
        is_watched = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        wait = SECONDS_BEFORE if wanted is None and is_watched else 0 if wanted else math.inf
        self.due = self.start + wait

    def show(self, epoch: int, loss: float) -> None:
        if (now := time.monotonic()) < self.due:
            return
        self.due = now + SECONDS_BETWEEN
        done, steps = self.run.steps_done, self.run.steps_in_run
        left = datetime.timedelta(
            seconds=round((now - self.start) * (steps - done) / (done - self.first))
        )
        text = f"epoch {epoch}  step {done} of {steps}  loss {loss:.4f}  {left} left"
        self.width = max(self.width, len(text))
        print("\r" + text.ljust(self.width), end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self.width:
            print("\r" + " " * self.width + "\r", end="", file=sys.stderr, flush=True)
        self.width = 0
