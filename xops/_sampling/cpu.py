"""The sampler's shortcut for host memory."""

import numpy as np

from interop._extend import Call, run_on_cpu


def draw(call: Call) -> list[np.ndarray]:
    """`call`, with its status read off the draws by NumPy: for (1, 128256), 360 us against 560."""
    given, draws, _, _ = call.static
    (samples,) = run_on_cpu(Call(call.kernel, call.arrays, (given, draws, False, False)))
    if call.check is not None and samples.size:
        x, worst = call.arrays[0], samples.argmin()
        if samples.item(worst) < 0:
            call.check((worst // (draws.samples or 1), False))
        elif not given.probs and x.shape[-1] >= 3 and 0 <= x.item(0) <= 1:
            call.check((-1, True))
    return [samples]
