"""Paddle's current CUDA stream."""

import paddle

from interop._adapters.paddle._tensors import gpu_number
from interop._streams import NO_STREAM, Event, Stream


class _CudaStream(Stream):
    def __init__(self, gpu: int) -> None:
        self._place = paddle.CUDAPlace(gpu)
        self._stream = paddle.device.current_stream(self._place)
        # DLPack calls the default stream 1.
        self.handle = self._stream.stream_base.raw_stream or 1

    def precede(self, other: int | None) -> None:
        if other is None:
            self._stream.synchronize()
        else:
            paddle.device.get_stream_from_external(other, self._place).wait_event(self.record())

    def record(self) -> Event:
        # An event belongs to whichever GPU is current.
        with paddle.device.device_guard(f"gpu:{self._place.get_device_id()}"):
            return self._stream.record_event()


def stream(device: str) -> Stream:
    return NO_STREAM if device == "cpu" else _CudaStream(gpu_number(device))
