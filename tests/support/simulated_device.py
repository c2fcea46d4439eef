"""A second device that computes on the CPU. Like a GPU, it mixes with no other, and the host must wait for it.

Importing this registers a back end for the whole process, for good.
"""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_setup_privateuseone_for_python_backend("simulated")
torch.simulated.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
_AUTOCAST = torch.library.Library("_", "IMPL")
_AUTOCAST.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")  # It may be asked for, and changes nothing.
DEVICE, CPU = torch.device("simulated:0"), torch.device("cpu")
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_READ_BY_THE_HOST = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.equal)


class OnDevice(torch.Tensor):
    is_cuda = True  # so that the compiled operators are chosen, as on a GPU

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=DEVICE, **layout)
        tensor.on_cpu = values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        raise RuntimeError("the simulated device is switched off")

    def as_subclass(self, kind):
        return self  # On a real device, it is a plain tensor already.

    def numpy(self):
        raise TypeError("can't convert a device's tensor to numpy")

    def tolist(self):
        return self.cpu().tolist()


def _on_cpu(value):
    if isinstance(value, torch.device):
        return CPU
    return value.on_cpu if isinstance(value, OnDevice) else value


def _check_unmixed(operator, args, kwargs):
    """As with CUDA, single numbers may come from the host, and so may indices."""
    if operator.overloadpacket in _INDEXING:
        if not isinstance(args[0], OnDevice):
            raise RuntimeError(f"{operator}: indices on the device for a tensor on the host")
        args = (args[0], *args[2:])
    if any(type(each) is not OnDevice and each.dim() for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)):
        raise RuntimeError(f"{operator}: expected all tensors to be on the same device")


class Simulation(TorchDispatchMode):
    """Inside it, `DEVICE` works. `syncs` counts each time that the host would wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.syncs = Counter()

    def _count_copy(self, source, is_to_device, non_blocking):
        if isinstance(source, OnDevice) and not is_to_device:
            self.syncs["download"] += 1
        elif is_to_device and not isinstance(source, OnDevice) and not non_blocking:
            self.syncs["upload"] += 1

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, operator.overloadpacket
        has_input = any(isinstance(each, OnDevice) for each in tree_leaves((args, kwargs)))
        gives_device = kwargs["device"].type == DEVICE.type if kwargs.get("device") else has_input
        if not has_input and not gives_device:
            return operator(*args, **kwargs)
        if kind is aten._to_copy:
            self._count_copy(args[0], gives_device, kwargs.get("non_blocking"))
        elif kind is aten.copy_:
            self._count_copy(args[1], isinstance(args[0], OnDevice), any(args[2:]))
        elif has_input:
            _check_unmixed(operator, args, kwargs)
        indices = [index for index in args[1] if index is not None] if kind in _INDEXING else []
        if kind in _READ_BY_THE_HOST or any(index.dtype == torch.bool or index.is_cpu for index in indices):
            self.syncs[kind.__name__] += 1

        result = operator(*tree_map(_on_cpu, args), **tree_map(_on_cpu, kwargs))
        if not gives_device:
            return result
        return return_and_correct_aliasing(operator, args, kwargs, tree_map_only(torch.Tensor, OnDevice, result))
