"""Sends gradients to the other ranks bucket by bucket, while the backward pass that finishes them goes on."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

MOST_VALUES = 50_000_000  # in a bucket, unless one parameter has more
LEAST_BUCKETS = 16  # so that most of a small model's gradients leave early too

Finish = Callable[[], Any]  # waits for a collective, and takes its result


class Bucket(NamedTuple):
    weights: list[Tensor]  # whose gradients it waits for
    send: Callable[[], Finish]  # starts the collective


def cut_into_runs(sizes: Sequence[int], total: int) -> list[range]:
    """The indices of the parameters in each bucket, from the last to the first. All groups have `total` values."""
    most = min(MOST_VALUES, total // LEAST_BUCKETS)
    runs: list[range] = []
    values = 0
    for index in reversed(range(len(sizes))):
        if runs and values + sizes[index] <= most:
            runs[-1] = range(index, runs[-1].stop)
            values += sizes[index]
        else:
            runs.append(range(index, index + 1))
            values = sizes[index]
    return runs


class BucketReducer:
    """Starts each bucket once its gradients are whole, and all before it have started: the ranks must keep one order.

    That order is the backward pass's, which is the reverse of `model_order`. On a GPU a bucket waits, on a stream of
    its own, for an event that follows its last gradient. A CUDA graph holds those events, and none of the collectives.
    """

    def __init__(self, buckets: Sequence[Bucket], model_order: Sequence[Tensor], device: torch.device) -> None:
        position = {weight: index for index, weight in enumerate(model_order)}
        self._buckets = sorted(buckets, key=lambda bucket: -position[bucket.weights[0]])
        self._index = {weight: index for index, bucket in enumerate(self._buckets) for weight in bucket.weights}
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._missing: list[set[Tensor]] | None = None  # for each bucket, during a step's last backward pass
        self._released = 0
        self._unfinished: list[Finish] = []
        self._is_recording = False
        self._recorded: list[torch.cuda.Event] = []

    def begin_last_pass(self) -> None:
        self._missing = [set(bucket.weights) for bucket in self._buckets]
        self._is_recording = self._stream is not None and torch.cuda.is_current_stream_capturing()
        if self._is_recording:
            self._recorded = []

    def mark_ready(self, weight: Tensor) -> None:
        """Learns that this pass has added its gradient of `weight`."""
        if self._missing is None:
            return
        if self._index[weight] < self._released:
            raise RuntimeError(
                "A weight got a second gradient in one backward pass, after its first was sent to the other ranks. "
                "In your mixer, call torch.utils.checkpoint with use_reentrant=False."
            )
        self._missing[self._index[weight]].discard(weight)
        while self._released < len(self._buckets) and not self._missing[self._released]:
            self._release()

    def end_pass(self) -> None:
        """After the last pass, starts the buckets that are left because some weight had no gradient."""
        if self._missing is None:
            return
        self._missing = None
        self.launch_remaining()
        if self._is_recording:
            self._is_recording = False
            self._released = 0

    def follow_replay(self) -> None:
        """Starts all buckets, each behind its event in the graph that has just been launched."""
        for bucket, event in zip(self._buckets, self._recorded, strict=True):
            self._start(bucket, after=event)
        self._released = len(self._buckets)

    def finish(self) -> None:
        """Sends whatever has not left. Work that is queued after this sees all the results."""
        self.launch_remaining()
        self._released = 0
        self.wait()

    def wait(self) -> None:
        """Orders all later work after the buckets that have been sent. On a GPU, the host does not block."""
        while self._unfinished:
            self._unfinished.pop(0)()
        if self._stream is not None:
            torch.cuda.current_stream().wait_stream(self._stream)

    def launch_remaining(self) -> None:
        """Starts all buckets that have not left."""
        while self._released < len(self._buckets):
            self._release()

    def _release(self) -> None:
        event = None
        if self._stream is not None:
            event = torch.cuda.Event(external=self._is_recording)
            event.record()
        if event is not None and self._is_recording:
            self._recorded.append(event)
        else:
            self._start(self._buckets[self._released], after=event)
        self._released += 1

    @torch.no_grad()
    def _start(self, bucket: Bucket, after: torch.cuda.Event | None) -> None:
        if self._stream is None or after is None:
            self._unfinished.append(bucket.send())
            return
        self._stream.wait_event(after)
        with torch.cuda.stream(self._stream):
            finish = bucket.send()
            finish()  # only this stream waits, and the bucket's copy is free again for the next
