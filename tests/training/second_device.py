"""A stand-in for a GPU. It computes on the CPU but, like CUDA, refuses mixed devices, NumPy, CPU
generators, integer products, fused optimisers over unlike strides, and waits in a recorded step.

Importing it changes PyTorch for the whole process, so `test_second_device.py` starts a new one.
"""

import gc
import sys
import weakref

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("second")
torch.second.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
torch.autograd.set_multithreading_enabled(False)
DEVICE, CPU, aten = torch.device("second:0"), torch.device("cpu"), torch.ops.aten
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot"}
WAITS = {"_local_scalar_dense", "nonzero", "equal", "bincount", "masked_select", "_unique2"}
recording, graphs_made, replays = [], [], []


def refuse_as_cuda(func, args, kwargs):
    name, given = func.overloadpacket.__name__, tree_leaves((args, kwargs))
    checked = [args[0], *args[2:]] if name in INDEXING else given  # Indices may be on the CPU.
    host = [t for t in checked if type(t) is not Second and isinstance(t, torch.Tensor)]
    takes_scalars = torch.Tag.pointwise in func.tags or name.startswith(
        ("_foreach", "fill", "mask")
    )
    mixed = [
        t for t in host if t.ndim or not (takes_scalars or (name in INDEXING and t is not args[0]))
    ]
    if mixed and name not in ("copy_", "_foreach_copy_"):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
    if any(isinstance(each, torch.Generator) for each in given):
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if name in PRODUCTS and not args[0].is_floating_point():
        raise RuntimeError(f"{name} is not implemented for {args[0].dtype} on CUDA")
    if name.startswith("_fused_"):
        for row in zip(*(each for each in args[:3] if each), strict=True):
            if (
                len(
                    {
                        tuple(s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1)
                        for t in row
                    }
                )
                > 1
            ):
                raise RuntimeError("params, grads and moments must have the same layout")
    if recording and (name in WAITS or (name == "copy_" and host) or kwargs.get("device") == CPU):
        raise RuntimeError(f"{func} is not permitted when stream is capturing")


def compute(func, args, kwargs):
    result = func(*args, **kwargs)
    if recording and not func.is_view and torch.Tag.inplace_view not in func.tags:
        fixed = tree_map(lambda t: t.detach() if torch.is_tensor(t) else t, (args, kwargs, result))
        recording[0].append((func, *fixed))
    return result


class Second(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, data):
        form = {"strides": data.stride(), "storage_offset": data.storage_offset()}
        self = cls._make_wrapper_subclass(cls, data.shape, dtype=data.dtype, device=DEVICE, **form)
        self.held = data
        return self

    def __init__(self, data): ...

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        refuse_as_cuda(func, args, kwargs)
        owners = {id(t.held): t for t in tree_leaves((args, kwargs)) if isinstance(t, Second)}
        plain, options = tree_map(lambda t: t.held if isinstance(t, Second) else t, (args, kwargs))
        leaves = options.get("device") == CPU or (func is aten.copy_.default and args[0].is_cpu)
        result = compute(func, plain, options | {"device": CPU} if "device" in options else options)

        def wrap(t):
            if leaves or not isinstance(t, torch.Tensor):
                return t
            if func._schema.is_mutable and (own := owners.get(id(t))) is not None:
                if (own.shape, own.stride()) != (t.shape, t.stride()):
                    with torch._C._DisableTorchDispatch(), torch.no_grad():
                        own.data = Second(t)
                return own
            with torch.inference_mode(t.is_inference()):
                return Second(t)

        return tree_map(wrap, result)

    def numpy(self, force=False):
        if not force:
            raise TypeError("can't convert second:0 device type tensor to numpy. Use Tensor.cpu()")
        return self.held.numpy(force=True)

    def __deepcopy__(self, memo):
        made = memo[id(self)] = Second(self.held.clone()).requires_grad_(self.requires_grad)
        made.__dict__ |= {k: v for k, v in self.__dict__.items() if k != "held"}
        return made

    def tolist(self):
        return self.held.tolist()

    def data_ptr(self):
        return self.held.data_ptr()

    def __repr__(self):
        return f"Second({self.held})"

    @property
    def is_cuda(self):  # Only for the stack's dropout. Elsewhere it would lead into torch.cuda.
        return sys._getframe(1).f_code.co_filename.endswith("/stack.py")


def factory(op):
    return lambda *args, **kwargs: Second(compute(op, args, kwargs | {"device": CPU}))


def copy_from(source, target, non_blocking=False):  # For torch.tensor(..., device=...).
    if recording:
        raise RuntimeError("A copy from the host is not permitted when stream is capturing")
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


library = torch.library.Library("aten", "IMPL")
library.impl("_copy_from", copy_from, "PrivateUse1")
for name in ("empty.memory_format", "empty_strided.default", "arange.default", "arange.start",
             "arange.start_step", "eye.default", "eye.m", "linspace.default", "randperm.default",
             "triu_indices.default", "tril_indices.default"):  # fmt: skip
    op = getattr(getattr(aten, name.split(".")[0]), name.split(".")[1])
    library.impl(op, factory(op), "PrivateUse1")


def record(work, device):
    """Like a CUDA graph, it repeats the kernels on the same memory, and no Python."""
    recording.append(kernels := [])
    try:
        output = work()
    finally:
        recording.clear()
    gc.collect()
    alive = [graph for graph in graphs_made if graph()]

    @torch.no_grad()
    def repeat():
        # On CUDA, destroying a graph frees the workspace that those beside it replay with.
        replays.append(all(graph() for graph in beside))
        for func, args, kwargs, places in kernels:
            for place, new in zip(
                tree_leaves(places), tree_leaves(func(*args, **kwargs)), strict=True
            ):
                if torch.is_tensor(place) and place.data_ptr() != new.data_ptr():
                    place.copy_(new)
        return output

    graphs_made.append(weakref.ref(repeat))
    for other in alive:
        other().beside.append(graphs_made[-1])
    repeat.beside = beside = alive
    return repeat


def install():
    from fedsap_app.training import devices, graphs

    real = devices.choose_device
    for name, module in sys.modules.items():
        if name.startswith("fedsap_app.") and vars(module).get("choose_device") is real:
            module.choose_device = lambda wanted: CPU if wanted == "cpu" else DEVICE
    graphs.RECORDERS["second"] = record
