"""torch's current CUDA stream."""

import functools

import torch

from interop._adapters.torch._tensors import refuse_other_devices
from interop._streams import NO_STREAM, Event, Stream

_external = functools.cache(torch.cuda.ExternalStream)


class _CudaStream(Stream):
    def __init__(self, device: str) -> None:
        self._stream = torch.cuda.current_stream(int(device.removeprefix("cuda:")))
        # DLPack calls the default stream 1.
        self.handle = self._stream.cuda_stream or 1

    def precede(self, other: int | None) -> None:
        if other is None:
            self._stream.synchronize()
        else:
            _external(other, self._stream.device).wait_event(self.record())

    def record(self) -> Event:
        return self._stream.record_event()


def stream(device: str) -> Stream:
    if device == "cpu":
        return NO_STREAM
    refuse_other_devices(device)
    return _CudaStream(device)
