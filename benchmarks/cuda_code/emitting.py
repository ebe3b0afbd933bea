"""Has `torch.compile` write CUDA code for tensors that lie on the CPU or the meta device.

The product's code runs unchanged. Inductor sees its graphs with fake CUDA inputs, and the wrappers
that it writes then run on the real inputs. They hand each Triton kernel to a launcher of ours.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

_CUDA = torch.device("cuda", 0)
# These would run something on the card while compiling, or find code written for another device.
_INDUCTOR_SETTINGS = {
    "joint_graph_constant_folding": False,
    "shape_padding": False,
    "triton.autotune_at_compile_time": False,
    "fx_graph_cache": False,
}


@dataclass(frozen=True)
class Kernel:
    name: str
    source: str  # a whole Python module
    launch: "Launcher"

    @property
    def parameters(self) -> list[str]:
        signature = self.source.partition(f"def {self.name}(")[2].partition("):")[0]
        return [parameter.partition(":")[0].strip() for parameter in signature.split(",")]

    def load(self) -> ModuleType:
        """Its attribute `name` is inductor's autotuner, with the kernel and its configurations."""
        from torch._inductor.codecache import PyCodeCache

        return PyCodeCache.load(self.source)

    def run(self, *arguments: Any, stream: object) -> None:
        self.launch(self, arguments)


Launcher = Callable[[Kernel, Sequence[Any]], None]


def emit_cuda_code(device: torch.device, launch: Launcher) -> list[Kernel]:
    """Holds for the rest of the process. The list that is returned grows as kernels are written."""
    from torch._functorch import config as autograd_config
    from torch._inductor import compile_fx, config
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.graph import GraphLowering

    kernels: list[Kernel] = []
    compile_graph, load_wrapper = compile_fx.compile_fx, GraphLowering.compile_to_module

    def compile_for_cuda(graph: torch.fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
        settings = _INDUCTOR_SETTINGS | (options.get("config_patches") or {})
        with config.patch(settings):
            return compile_graph(_on_cuda(graph), _fakes_on_cuda(graph, inputs))

    def note_kernel(_: object, name: str, source: str, device_str: str) -> Kernel:
        kernels.append(Kernel(name, source, launch))
        return kernels[-1]

    def allocate(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> Tensor:
        buffer = torch.empty_strided(size, stride, dtype=dtype, device=device)
        if device.type == "cpu" and buffer.is_floating_point():
            buffer.fill_(torch.nan)  # so that a kernel which leaves a gap is found out
        return buffer

    def load_wrapper_for_device(lowering: GraphLowering) -> Any:
        wrapper: Any = load_wrapper(lowering)
        wrapper.empty_strided_cuda = allocate
        wrapper.get_raw_stream = lambda index: None
        return wrapper

    autograd_config.force_non_lazy_backward_lowering = True
    autograd_config.enable_autograd_cache = False
    patch.object(compile_fx, "compile_fx", compile_for_cuda).start()
    patch.object(AsyncCompile, "triton", note_kernel).start()
    patch.object(GraphLowering, "compile_to_module", load_wrapper_for_device).start()
    return kernels


def _on_cuda(graph: torch.fx.GraphModule) -> torch.fx.GraphModule:
    for node in graph.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", _CUDA)
    graph.recompile()
    return graph


def _fakes_on_cuda(graph: torch.fx.GraphModule, inputs: list[Any]) -> list[Any]:
    """They take their shapes from the graph, where a size may be a symbol."""

    def fake(x: Tensor) -> Tensor:
        return torch.empty_strided(
            x.shape, x.stride(), dtype=x.dtype, device=_CUDA, requires_grad=x.requires_grad
        )

    fake_mode = torch._guards.TracingContext.get().fake_mode
    assert fake_mode is not None
    with fake_mode:
        pairs = zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True)
        return [fake(n.meta["example_value"]) if isinstance(x, Tensor) else x for n, x in pairs]
