"""Reduces gradients bucket by bucket, overlapped with a step's last backward pass."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAX_BUCKET_NUMEL = 50_000_000  # Only a single larger parameter makes a larger bucket.
MIN_BUCKETS = 16  # Even a small model then overlaps most of its reduction with the backward pass.

Finish = Callable[[], Any]  # Calling this waits for a collective and stores its result.


class Bucket(NamedTuple):
    weights: list[Tensor]  # The bucket is ready when all of these have their gradients.
    send: Callable[[], Finish]  # This launches the collective.


def assign_buckets(sizes: Sequence[int], total: int) -> list[range]:
    """Returns each bucket's parameter indices, last parameters first. `total` counts the elements of all groups."""
    limit = min(MAX_BUCKET_NUMEL, total // MIN_BUCKETS)
    buckets: list[range] = []
    values = 0
    for index in reversed(range(len(sizes))):
        if buckets and values + sizes[index] <= limit:
            buckets[-1] = range(index, buckets[-1].stop)
            values += sizes[index]
        else:
            buckets.append(range(index, index + 1))
            values = sizes[index]
    return buckets


class BucketReducer:
    """Launches each bucket's collective once its gradients are complete, in the same order on all ranks.

    The order is that of the backward pass, the reverse of `model_order`. On a GPU the collectives run on a side stream,
    each after an event that follows its last gradient. A CUDA graph captures those events but no collective.
    """

    def __init__(self, buckets: Sequence[Bucket], model_order: Sequence[Tensor], device: torch.device) -> None:
        position = {weight: index for index, weight in enumerate(model_order)}
        self._buckets = sorted(buckets, key=lambda bucket: -position[bucket.weights[0]])
        self._index = {weight: index for index, bucket in enumerate(self._buckets) for weight in bucket.weights}
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._missing: list[set[Tensor]] | None = None  # This is set only during a step's last backward pass.
        self._launched = 0
        self._in_flight: list[Finish] = []
        self._is_capturing = False
        self._captured_events: list[torch.cuda.Event] = []

    def begin_last_pass(self) -> None:
        self._missing = [set(bucket.weights) for bucket in self._buckets]
        self._is_capturing = self._stream is not None and torch.cuda.is_current_stream_capturing()
        if self._is_capturing:
            self._captured_events = []

    def mark_ready(self, weight: Tensor) -> None:
        """Notes that the gradient of `weight` has been accumulated, and launches the buckets that are then ready."""
        if self._missing is None:
            return
        if self._index[weight] < self._launched:
            raise RuntimeError(
                "A weight got a second gradient in one backward pass, after its first was sent to the other ranks. "
                "In your mixer, call torch.utils.checkpoint with use_reentrant=False."
            )
        self._missing[self._index[weight]].discard(weight)
        while self._launched < len(self._buckets) and not self._missing[self._launched]:
            self._launch_next()

    def end_pass(self) -> None:
        """After the last backward pass, launches the buckets that still wait for a weight that got no gradient."""
        if self._missing is None:
            return
        self._missing = None
        self.launch_remaining()
        if self._is_capturing:
            self._is_capturing = False
            self._launched = 0

    def follow_replay(self) -> None:
        """Launches all buckets, each after its event in the CUDA graph whose replay has just been queued."""
        for bucket, event in zip(self._buckets, self._captured_events, strict=True):
            self._start(bucket, after=event)
        self._launched = len(self._buckets)

    def finish(self) -> None:
        """Launches the remaining buckets, and orders all later work after every reduction."""
        self.launch_remaining()
        self._launched = 0
        self.wait()

    def wait(self) -> None:
        """Orders all later work after the reductions in flight. On a GPU, this does not block the CPU."""
        while self._in_flight:
            self._in_flight.pop(0)()
        if self._stream is not None:
            torch.cuda.current_stream().wait_stream(self._stream)

    def launch_remaining(self) -> None:
        """Launches every bucket that has not been launched in this step."""
        while self._launched < len(self._buckets):
            self._launch_next()

    def _launch_next(self) -> None:
        event = None
        if self._stream is not None:
            event = torch.cuda.Event(external=self._is_capturing)
            event.record()
        if event is not None and self._is_capturing:
            self._captured_events.append(event)
        else:
            self._start(self._buckets[self._launched], after=event)
        self._launched += 1

    @torch.no_grad()
    def _start(self, bucket: Bucket, after: torch.cuda.Event | None) -> None:
        if self._stream is None or after is None:
            self._in_flight.append(bucket.send())
            return
        self._stream.wait_event(after)
        with torch.cuda.stream(self._stream):
            finish = bucket.send()
            finish()  # Only this stream waits. The next bucket can then reuse the memory of this one's copy.
