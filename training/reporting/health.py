"""Detects skipped steps, loss spikes and divergence. All ranks see the same losses, so they all decide alike."""

import logging
import math
import statistics
from collections import deque
from collections.abc import Iterable
from typing import Any

from ..step.engine import StepResult

log = logging.getLogger(__name__)

WINDOW = 50  # A loss is compared with those of this many recent steps.
MIN_HISTORY = 10
SPIKE_DEVIATIONS = 10.0  # A spike exceeds the recent median by this many median absolute deviations,
SPIKE_RISE = 0.05  # and also by this fraction of the median.
DIVERGED_FRACTION = 0.5  # A diverged loss has risen this far from the best median towards that of uniform guessing,
DIVERGED_NATS = 1.0  # and by at least this many nats.
HARD_TEXT_STEPS = 10  # Fewer diverged steps in a row, all better than guessing, may be only a stretch of hard text.
BLOWN_UP = 1.5  # No change of text explains a loss of this many times that of guessing.
BLOWN_UP_PATIENCE = 20  # A run gets this many steps to recover from such a loss.


class Health:
    """Tracks a run's recent losses.

    Args:
        earlier: the metrics logged so far, so that a resumed run flags the same steps as an uninterrupted one.
        vocab_size: gives the loss of uniform guessing. Without it, no loss counts as diverged.
    """

    def __init__(self, earlier: Iterable[dict[str, Any]], vocab_size: int | None = None) -> None:
        self.skipped_in_a_row = 0
        self.diverged_in_a_row = 0
        self.diverged_since = 0  # This is the first of those steps.
        self.weights_are_healthy = True  # The latest loss was not a spike, and had not diverged.
        self.best_median = math.inf
        self._uniform_loss = math.log(vocab_size) if vocab_size else math.inf
        self._worst_diverged = 0.0
        self._losses: deque[float] = deque(maxlen=WINDOW)
        for line in earlier:
            if not line.get("skipped") and line["loss"] is not None:
                self._record(line.get("step", 0), line["loss"])

    def flags(self, step: int, result: StepResult) -> dict[str, bool]:
        """Records a step, and returns the metrics that mark it as skipped, as a spike or as diverged."""
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if result.skipped else 0
        if result.skipped:
            log.warning("Step %d was skipped, because its gradient is not finite.", step)
            return {"skipped": True}
        flags = {}
        if self._is_spike(result.loss):
            median = statistics.median(self._losses)
            log.warning("Loss spike at step %d: %.3f, where the recent median is %.3f.", step, result.loss, median)
            flags["spike"] = True
        self._record(step, result.loss)
        if self.diverged_in_a_row >= HARD_TEXT_STEPS or self._worst_diverged > self._uniform_loss:
            flags["diverged"] = True
        self.weights_are_healthy = not flags and not self.diverged_in_a_row  # A suspicion already stops pruning.
        return flags

    def saturation(self, step: int, count: int) -> dict[str, int]:
        """Warns if `count` gradient values overflowed FP8 in a step, and returns the count as a metric."""
        if count:
            log.warning(
                "Step %d: %d gradient values were too large for FP8, and were clamped. "
                "If that goes on, resume with train.precision=bf16.",
                step,
                count,
            )
        return {"saturated": count}

    @property
    def is_worth_saving(self) -> bool:
        """Whether the latest step was taken, with a loss that had not diverged."""
        return not self.skipped_in_a_row and not self.diverged_in_a_row

    def should_abort(self, patience: int, is_final_step: bool) -> bool:
        """Returns whether the loss has diverged for `patience` steps, or for fewer if it has blown up."""
        if self._worst_diverged > BLOWN_UP * self._uniform_loss:
            patience = 1 if is_final_step else min(patience, BLOWN_UP_PATIENCE)
        return self.diverged_in_a_row >= max(patience, 1)

    def _is_spike(self, loss: float) -> bool:
        if len(self._losses) < MIN_HISTORY:
            return False
        median = statistics.median(self._losses)
        deviation = statistics.median(abs(recent - median) for recent in self._losses)
        return loss > median + max(SPIKE_DEVIATIONS * deviation, SPIKE_RISE * median)

    def _record(self, step: int, loss: float) -> None:
        margin = max(DIVERGED_FRACTION * (self._uniform_loss - self.best_median), DIVERGED_NATS)
        if self.diverged_in_a_row:
            margin /= 2  # The loss must fall well below the threshold to count as recovered.
        self.diverged_in_a_row = self.diverged_in_a_row + 1 if loss > self.best_median + margin else 0
        if self.diverged_in_a_row == 1:
            self.diverged_since = step
        self._worst_diverged = max(self._worst_diverged, loss) if self.diverged_in_a_row else 0.0
        self._losses.append(loss)
        self.best_median = min(self.best_median, statistics.median(self._losses))
