"""A stand-in GPU that computes on the CPU, keeps a GPU's rules, and counts launches, uploads and waits.

    with simulated("T4") as gpu:
        rslr.run(Config(...))  # `auto` now finds "cuda"

It leans on private parts of torch, and one of them cannot be switched off again: use it in a process of its own.
It checks placement, types and the flow of data. It says nothing of speed, memory or a vendor's kernels.
"""

from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten
MODELS = ("H100", "T4", "MPS")
FREE_BYTES = 2**36
COPIES = {aten._to_copy, aten.copy_}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
READ_BY_HOST = {aten._local_scalar_dense, aten.nonzero, aten.bincount, aten.equal, aten.masked_select, aten._unique2}
NO_KERNEL = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided, aten._unsafe_view}
PRODUCTS = {aten.convolution, aten.convolution_backward, aten.mm, aten.addmm, aten.bmm}
FUSED_STEPS = {aten._fused_sgd_: 3, aten._fused_adamw_: 4}  # how many leading arguments are lists of like tensors


class OnGpu(torch.Tensor):
    """Claims to be on `device`. Its values are in `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host, device):
        layout = host.shape, host.stride(), host.storage_offset()
        self = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device=device)
        self.host = host
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return Gpu.active.__torch_dispatch__(func, types, args, kwargs)

    def __repr__(self):
        return f"OnGpu({self.host!r})"

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert a device tensor to numpy")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.cpu().tolist()

    @torch.no_grad()
    def backward(self):
        """Autograd's engine would ask the missing driver for streams, so call the nodes here, in the engine's order."""
        nodes, unvisited = {self.grad_fn}, [self.grad_fn]
        while unvisited:
            parents = {parent for parent, _ in unvisited.pop().next_functions} - nodes - {None}
            nodes |= parents
            unvisited += parents
        waiting = defaultdict(dict, {self.grad_fn: {0: torch.ones_like(self)}})
        for node in sorted(nodes, key=lambda node: 1 if hasattr(node, "variable") else -node._sequence_nr()):
            given = waiting.pop(node, {})
            grads = node(*map(given.get, range(len(node._input_metadata))))
            grads = grads if isinstance(grads, tuple) else [grads]
            for (parent, slot), grad in zip(node.next_functions, grads, strict=False):
                if parent is not None and grad is not None:
                    wanted, sums = parent._input_metadata[slot], waiting[parent]
                    grad = grad.sum_to_size(wanted.shape).to(wanted.dtype)
                    sums[slot] = sums[slot] + grad if slot in sums else grad


def compute(func, args, kwargs):
    """`func` on host tensors, with the arithmetic of a GPU where the CPU's differs."""
    if func.overloadpacket in (aten._softmax, aten._log_softmax) and args[2]:  # only CUDA widens as it goes
        return func(args[0].float(), args[1], False)
    if func.overloadpacket in (aten._softmax_backward_data, aten._log_softmax_backward_data):  # and narrows again
        return func(*args[:3], args[0].dtype).to(args[3])
    if func.overloadpacket in PRODUCTS and (half := args[0].dtype).itemsize == 2:  # tensor cores sum in float32
        if any(value.dtype != half for value in args if isinstance(value, torch.Tensor)):
            raise RuntimeError(f"Mixed types in {func}")
        result = func(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
        return tree_map_only(torch.Tensor, lambda value: value.to(half), result)
    return func(*args, **kwargs)


class Gpu(TorchDispatchMode):
    """`counts` holds the "launches", the "uploads", and the "syncs" in which the host waits for the device."""

    def __init__(self, model):
        super().__init__()
        Gpu.active, self.model, self.counts, self.product_types = self, model, Counter(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
        devices = [value.device for value in tensors if isinstance(value, OnGpu)]
        device = kwargs.get("device") or next(iter(devices), None)
        if not devices and (device is None or device.type != "cuda"):
            return func(*args, **kwargs)
        if device.type == "cuda" and device.index not in (None, 0):
            raise RuntimeError("CUDA error: invalid device ordinal")

        if func.overloadpacket in COPIES:
            self.check_copy(func, args, kwargs, device)
        else:
            self.check_operation(func, args, tensors)
        self.counts["launches"] += not func.is_view and func.overloadpacket not in NO_KERNEL

        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        with torch.autocast("cpu", enabled=False):
            result = compute(func, *tree_map_only(OnGpu, lambda value: value.host, (args, kwargs)))
        written = {id(getattr(value, "host", value)): value for value in tensors if func._schema.is_mutable}

        def placed(value):
            if id(value) in written or not isinstance(value, torch.Tensor) or device.type != "cuda":
                return written.get(id(value), value)
            if self.model == "MPS" and value.dtype == torch.float64:
                raise TypeError("MPS has no float64")
            return OnGpu(value, torch.device("cuda", 0))

        return tree_map(placed, result)

    def check_copy(self, func, args, kwargs, device):
        origin, destination = (
            (args[1].device, args[0].device) if func.overloadpacket is aten.copy_ else (args[0].device, device)
        )
        if origin.type == destination.type:
            return
        waits = not (kwargs.get("non_blocking") or args[2:3] == (True,))
        if self.model == "MPS" and not waits:
            raise RuntimeError("MPS may read a non-blocking copy's memory after it is freed")
        self.counts.update(uploads=destination.type == "cuda", syncs=waits)

    def check_operation(self, func, args, tensors):
        operation = func.overloadpacket
        indices = [index for index in args[1] if index is not None] if operation in INDEXING else []
        may_be_anywhere = {id(index) for index in indices if isinstance(args[0], OnGpu)}
        may_be_anywhere |= {id(value) for value in tensors[func._schema.is_mutable :] if not value.dim()}
        if any(value.is_cpu and id(value) not in may_be_anywhere for value in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
        self.counts["syncs"] += operation in READ_BY_HOST or any(i.dtype == torch.bool or i.is_cpu for i in indices)
        if operation in PRODUCTS:
            self.product_types.add(args[0].dtype)
        if self.model == "MPS" and operation is aten.random_ and args[1:3] == (-(2**63), None):
            raise RuntimeError("MPS cannot draw from the full range of int64")
        for alike in zip(*filter(None, args[: FUSED_STEPS.get(operation, 0)]), strict=True):
            if (
                len({(t.dtype, *(step for step, n in zip(t.stride(), t.shape, strict=True) if n > 1)) for t in alike})
                > 1
            ):
                raise RuntimeError(f"{func} needs a parameter, its gradient and its state in one type and layout")


@contextmanager
def simulated(model):
    """One of `MODELS`. A torch without MPS cannot name that device, so there too it is "cuda", but not to rslr."""
    torch._C._ensureCUDADeviceGuardSet()
    answers = {
        "_lazy_init": None,
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": f"simulated {model}",
        "get_device_properties": SimpleNamespace(major=9 if model == "H100" else 7),
        "mem_get_info": (FREE_BYTES, FREE_BYTES),
        "is_current_stream_capturing": False,
        "get_rng_state": None,
        "set_rng_state": None,
    }
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(patch.object(torch.cuda, name, lambda *_, answer=answer, **__: answer))
        if model == "MPS":
            stack.enter_context(patch("rslr.base.devices._is_cuda", return_value=False))
        stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        # Without these, torch.tensor(device=...) bypasses the mode, and Module.to drops the subclass.
        for switch in (torch._C._set_only_lift_cpu_tensors, torch.__future__.set_overwrite_module_params_on_conversion):
            switch(True)
            stack.callback(switch, False)
        yield stack.enter_context(Gpu(model))
