"""A second torch device that computes real numbers on the CPU, and refuses what a GPU refuses.

It raises on tensors of two devices, on `.numpy()` and on CPU generators, as CUDA does, and on float64, as Apple's MPS
does. It shows nothing about streams, pinned memory or kernels. Importing it changes torch for the whole process,
through private interfaces, so it needs a process of its own.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend


class Backend(_DummyBackendModule):
    """What torch asks of `torch.shadow`. Its random numbers are the CPU's."""

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def manual_seed(self, seed):
        torch.default_generator.manual_seed(seed)

    def device(self, device):
        return nullcontext()


_setup_privateuseone_for_python_backend("shadow", backend_module=Backend())
torch.autograd.set_multithreading_enabled(False)

DEVICE = torch.device("shadow:0")
aten = torch.ops.aten
COPIES = {aten.copy_.default, aten._to_copy.default}
INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}


class Shadow(torch.Tensor):
    """A tensor on the second device. `real_tensor` is the CPU tensor that holds its numbers."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, real):
        if real.dtype == torch.float64:
            raise TypeError("this device has no float64")
        self = torch.Tensor._make_wrapper_subclass(
            cls, real.shape, real.stride(), real.storage_offset(), dtype=real.dtype, device=DEVICE
        )
        self.real_tensor = real
        return self

    def tolist(self):
        return self.real_tensor.tolist()

    def __repr__(self):
        return f"Shadow({self.real_tensor})"

    def __deepcopy__(self, memo):
        with torch.no_grad():
            copy = self.clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


def run(func, args, kwargs):
    """Check one operation as a GPU would, and compute it on the CPU."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    on_device = any(isinstance(tensor, Shadow) for tensor in tensors)
    target = kwargs.get("device")
    if not on_device and (target is None or target.type != DEVICE.type):
        return func(*args, **kwargs)
    if on_device and func not in COPIES:
        checked = [args[0], *args[2:3]] if func in INDEXING else tensors  # Indices may lie on the CPU.
        if any(tensor.ndim and not isinstance(tensor, Shadow) for tensor in checked):
            raise RuntimeError(f"two devices in {func}")
    if on_device and kwargs.get("generator") is not None:
        raise RuntimeError(f"a CPU generator in {func}")

    real_args, real_kwargs = tree_map_only(Shadow, lambda tensor: tensor.real_tensor, (args, kwargs))
    if target is not None:
        real_kwargs["device"] = torch.device("cpu")
    result = func(*real_args, **real_kwargs)
    if target is not None and target.type == "cpu":
        return result
    if func is aten.copy_.default:
        return args[0]
    wrapped = tree_map_only(torch.Tensor, Shadow, result)
    return return_and_correct_aliasing(func, args, kwargs, wrapped) if on_device and result is not None else wrapped


class Operations(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


class Constructors(TorchFunctionMode):
    """Handles the calls that make a tensor from Python values, which never reach the dispatcher."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        on_device = bool(args) and isinstance(args[0], Shadow)
        if func is torch.Tensor.new_tensor and on_device:
            return torch.tensor(args[1], dtype=args[0].dtype).to(DEVICE)
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") is not None:
            device = kwargs.pop("device")
            return func(*args, **kwargs).to(device)
        if func is torch.Tensor.__setitem__ and on_device and not isinstance(args[2], torch.Tensor):
            return args[0][args[1]].fill_(args[2])
        return func(*args, **kwargs)


class ThreadPool(ThreadPoolExecutor):
    """A pool whose tasks can use the device: torch's modes hold for one thread only."""

    def submit(self, function, *arguments):
        return super().submit(second_device()(function), *arguments)


@contextmanager
def second_device():
    """Make the device usable in this thread, and yield its name."""
    with Operations(), Constructors():
        yield str(DEVICE)
