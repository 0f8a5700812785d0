"""Copies a rank's checkpoint tensors to CPU memory, so that they can be written while training continues."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

from ...artifacts.checkpoint.tensors import Snapshot

PORTABLE = 1  # cudaHostRegisterPortable pins the memory for every GPU.
ALIGNMENT = 64


class HostCopies:
    """Owns one buffer, which it keeps between copies so that only the first has to allocate and pin it."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8)
        self._is_pinned = False

    @property
    def bytes(self) -> int:
        return len(self._buffer)

    def copy(self, snapshot: Snapshot) -> Snapshot:
        """Returns a finished copy, which is valid until the next call. It raises `MemoryError` if the host is full."""
        sources = [x for tensors in snapshot.files.values() for x in tensors.values()]
        on_gpu = any(x.is_cuda for x in sources)
        sizes = [x.nbytes + -x.nbytes % ALIGNMENT for x in sources]
        if sum(sizes) > self.bytes:
            self._allocate(sum(sizes), pinned=on_gpu)
        spaces = iter(self._buffer[: sum(sizes)].split(sizes))

        def copy_of(x: Tensor) -> Tensor:
            return next(spaces)[: x.nbytes].view(x.dtype).view(x.shape).copy_(x, non_blocking=True)

        files = {file: {name: copy_of(x) for name, x in tensors.items()} for file, tensors in snapshot.files.items()}
        if on_gpu:
            torch.cuda.current_stream().synchronize()
        return snapshot._replace(files=files)

    def close(self) -> None:
        if self._is_pinned:
            torch.cuda.cudart().cudaHostUnregister(self._buffer.data_ptr())
        self._buffer, self._is_pinned = torch.empty(0, dtype=torch.uint8), False

    def _allocate(self, size: int, pinned: bool) -> None:
        """Maps and pins the pages itself, because PyTorch would round pinned memory up to a power of two."""
        self.close()
        try:
            pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise MemoryError(f"the host cannot allocate {size:,} bytes") from error
        buffer = torch.frombuffer(pages, dtype=torch.uint8)
        if pinned and (status := int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), size, PORTABLE))):
            with suppress(RuntimeError):  # CUDA reports the error again at the next launch, so this one absorbs it.
                torch.ones(1, device="cuda")
            raise MemoryError(f"CUDA cannot pin {size:,} bytes (error {status})")
        self._buffer, self._is_pinned = buffer, pinned
