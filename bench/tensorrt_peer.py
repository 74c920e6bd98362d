"""TensorRT 10 or later, for context: an engine built for these very sizes, and replayed as a CUDA graph."""

import numpy as np

from bench.peer_models import prepared
from bench.rig import Contender, PeerMissingError, Problem, Rig
from ep_cuda.core.dtypes import Array


def engine(rig: Rig, problem: Problem) -> Contender:
    if rig.rehearsal:
        raise PeerMissingError("it needs a GPU")
    import tensorrt

    logger = tensorrt.Logger(tensorrt.Logger.ERROR)
    builder, runtime = tensorrt.Builder(logger), tensorrt.Runtime(logger)
    # The model's own types decide, and TF32 is allowed by default.
    network = builder.create_network(1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = tensorrt.OnnxParser(network, logger)
    if not parser.parse(prepared(problem.model, problem.feeds, problem.precision)):
        raise RuntimeError(str(parser.get_error(0)))
    plan = builder.build_serialized_network(network, builder.create_builder_config())
    if plan is None:
        raise RuntimeError("it built no engine")
    built = runtime.deserialize_cuda_engine(plan)
    context = built.create_execution_context()

    output, result = problem.model.graph.output[0].name, np.full_like(problem.expected, np.nan)
    memories = {}
    for name, array in {**problem.feeds, output: result}.items():
        memories[name] = rig.device.allocate(array.nbytes)
        rig.stream.upload(memories[name].address, array.reshape(-1).view(np.uint8))
        context.set_tensor_address(name, memories[name].address)

    def enqueue() -> None:
        if not context.execute_async_v3(rig.stream_handle):
            raise RuntimeError("its engine did not run")

    def fetch() -> Array:
        rig.stream.download(result.reshape(-1).view(np.uint8), memories[output].address)
        rig.stream.synchronize()
        return result

    enqueue()  # the first run sets things up, which a capture would refuse
    rig.stream.synchronize()
    return Contender(rig.stream.capture(enqueue).replay, fetch, (logger, runtime, built, context))
