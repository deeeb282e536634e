"""A kernel, compiled for a device and for the operands of a plan."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from interop._compile import Options, Program
from interop._jax_devices import Target
from interop._launch import launcher
from interop._launch.plan import Signature, operand_specs, restore
from interop._memory import KNOWN, unsupported_dtype
from interop._op import Kernel

if TYPE_CHECKING:
    from interop._launch.cuda import Kernels


class Mode(NamedTuple):
    """What a program depends on, apart from the op and its arguments."""

    target: Target
    deterministic: bool
    for_launcher: bool
    narrows_indices: bool
    """Whether indices come back as int32, as JAX's own do outside 64-bit mode."""


class DeviceProgram(Program):
    kernels: "Kernels | None" = None
    """What the launcher runs. If there are none, `refusal` says why XLA's runtime must."""
    refusal = "the tensors are not one framework's on a CUDA stream, or XOPS_LAUNCH is 'xla'"

    def __init__(
        self,
        kernel: Kernel,
        static: tuple[Hashable, ...],
        signature: Signature,
        x64: bool,
        indices: tuple[int, ...],
        has_status: bool,
        mode: Mode,
    ) -> None:
        narrowed = indices if mode.narrows_indices else ()

        def fn(*operands: Any) -> tuple[Any, ...]:
            outputs = kernel(*restore(signature, operands), *static)
            return tuple(y.astype(np.int32) if i in narrowed else y for i, y in enumerate(outputs))

        key = (kernel, static, signature, x64, indices, mode)
        super().__init__(fn, operand_specs(signature), x64, mode.target.device, key)
        self.target, self.results = mode.target, self.outputs[: len(self.outputs) - has_status]
        for result in self.results:
            if result.dtype not in KNOWN:
                raise unsupported_dtype(result.dtype)
        self.options: Options = {}
        if mode.deterministic:
            # For what would still add with atomics, such as the gradient of overlapping strides.
            self.options["xla_gpu_deterministic_ops"] = True
        if mode.for_launcher:
            self.options |= launcher.OPTIONS
        self.compile(self.options)
        if mode.for_launcher:
            loaded = launcher.load(self, mode.target.device)
            if isinstance(loaded, str):
                self.refusal = loaded
            else:
                self.kernels = loaded
