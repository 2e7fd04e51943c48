"""Whether a kernel may read a tensor through its pointer, behind PyTorch's back.

Every private name of PyTorch that this package uses is here.
"""

import torch
from torch import Tensor, nn
from torch._C._functorch import is_functorch_wrapped_tensor

_TRACING_MODES = torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's memory holds its values. That of a subclass or a lazy zero tensor may not."""
    return (
        (type(tensor) is Tensor or type(tensor) is nn.Parameter)
        and torch._C._has_storage(tensor)
        and not (tensor.is_neg() or tensor._is_zerotensor() or is_functorch_wrapped_tensor(tensor))
    )


def owns_its_memory(tensor: Tensor) -> bool:
    """Whether no other tensor can see its memory."""
    # The two users are `tensor` and the storage object made for this question.
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2


def has_saved_tensor_hooks() -> bool:
    """Whether a tensor that is saved for backward now would be packed, as by `save_on_cpu`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_transformed() -> bool:
    """Whether this runs inside a transform of `torch.func`."""
    return torch._C._are_functorch_transforms_active()


def is_traced() -> bool:
    """Whether PyTorch is compiling, transforming or faking operations, and so would miss a kernel's work."""
    if torch.compiler.is_compiling() or is_transformed():
        return True
    return torch._C._len_torch_dispatch_stack() > 0 and any(map(torch._C._get_dispatch_mode, _TRACING_MODES))


def why_not_plain(tensor: Tensor) -> str:
    """The cause, for a message, when `is_traced` holds or `is_plain` does not."""
    if type(tensor) not in (Tensor, nn.Parameter):
        return f"{type(tensor).__name__} is a tensor subclass"
    if is_transformed():
        return "a torch.func transform is running"
    return "PyTorch is tracing" if is_traced() else "a tensor's memory does not hold its values"
