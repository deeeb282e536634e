"""What the tests of ONNX and TensorRT share."""

import numpy as np
from hypothesis import strategies as st

OPEN_AXES = st.sets(st.integers(0, 2))


def opened(shape, axes):
    return tuple(None if axis in axes else size for axis, size in enumerate(shape))


def counting(shape, dtype="f4"):
    return np.arange(np.prod(shape, dtype=int), dtype=dtype).reshape(shape)


class Engine:
    """A TensorRT network. Building needs no GPU, and running does."""

    def __init__(self):
        import tensorrt_rtx as trt

        self.trt, self.logger = trt, trt.Logger(trt.Logger.ERROR)
        self.builder = trt.Builder(self.logger)
        self.network = self.builder.create_network(0)

    def input(self, shape):
        return self.network.add_input(
            "x", self.trt.float32, [-1 if n is None else n for n in shape]
        )

    def parse(self, model):
        self._parser = self.trt.OnnxParser(self.network, self.logger)
        assert self._parser.parse(model), self._parser.get_error(0)

    def output_shapes(self):
        return [tuple(self.network.get_output(i).shape) for i in range(self.network.num_outputs)]

    def build(self, **ranges):
        """Each input's smallest, usual and largest shape."""
        config, profile = (
            self.builder.create_builder_config(),
            self.builder.create_optimization_profile(),
        )
        for name, shapes in ranges.items():
            profile.set_shape(name, *shapes)
        if ranges:
            config.add_optimization_profile(profile)
        plan = self.builder.build_serialized_network(self.network, config)
        assert plan is not None and plan.nbytes
        return plan

    def run(self, plan, inputs, most_bytes=1 << 20):
        """A size may depend on the data, so each output gets ample room and reports its shape."""
        import torch

        trt, runtime = self.trt, self.trt.Runtime(self.logger)
        engine = runtime.deserialize_cuda_engine(plan)
        context = engine.create_execution_context()

        class Output(trt.IOutputAllocator):
            def __init__(self, name):
                trt.IOutputAllocator.__init__(self)
                self.dtype, self.shape = np.dtype(trt.nptype(engine.get_tensor_dtype(name))), None
                self.memory = torch.empty(most_bytes, dtype=torch.uint8, device="cuda")
                context.set_output_allocator(name, self)

            def reallocate_output_async(self, name, memory, size, alignment, stream):
                return self.memory.data_ptr() if size <= most_bytes else 0

            def notify_shape(self, name, shape):
                self.shape = tuple(shape)

            def values(self):
                flat = self.memory.cpu().numpy().view(self.dtype)
                return flat[: np.prod(self.shape, dtype=int)].reshape(self.shape)

        held = {name: torch.tensor(array, device="cuda") for name, array in inputs.items()}
        for name, tensor in held.items():
            context.set_input_shape(name, tuple(tensor.shape))
            context.set_tensor_address(name, tensor.data_ptr())
        outputs = [Output(self.network.get_output(i).name) for i in range(self.network.num_outputs)]
        assert context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
        torch.cuda.synchronize()
        return [output.values() for output in outputs]
