"""A slice as TensorRT layers."""

from typing import Any

from xops.export._spec import SliceSpec


def tensorrt_slice(network: Any, tensor: Any, spec: SliceSpec) -> Any:
    """Adds `spec` to an `INetworkDefinition`, and returns the output `ITensor`.

    The slice layer has one output and keeps the rank, so a shuffle drops a selected axis.
    """
    if tuple(tensor.shape) != spec.input_shape:
        raise ValueError(
            f"tensor has shape {tuple(tensor.shape)}; expected the spec's, {spec.input_shape}. "
            "Make the spec from this tensor's shape, which must be static."
        )
    output = network.add_slice(tensor, spec.start, spec.size, spec.stride).get_output(0)
    if spec.output_shape == spec.size:
        return output
    shuffle = network.add_shuffle(output)
    # By default a 0 would mean "as in the input".
    shuffle.zero_is_placeholder = False
    shuffle.reshape_dims = spec.output_shape
    return shuffle.get_output(0)
