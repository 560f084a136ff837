"""A simulated accelerator, "sim", so that the path that a GPU takes is tested on any machine.

Its tensors are ordinary tensors of torch's spare device type, whose memory is borrowed from the host, and whose kernels
are the CPU's. Like CUDA, it refuses tensors of two devices in one operation, has a random generator of its own, casts
under autocast, runs recurrent layers as cuDNN does, and has no deterministic CTC. `meter` counts its waits and bytes.

Importing this registers the device for the whole process, so these tests run in a pytest of their own.
"""

import collections
import contextlib
import functools
import sys
import threading
import weakref
from pathlib import Path

import torch
from torch.utils import _pytree, backend_registration

import trainlab

aten = torch.ops.aten
SIM = torch.device("privateuseone", 0)
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
PACKAGE = str(Path(trainlab.__file__).parent)


class Meter:
    """The waits for the device, by the line of trainlab that caused each, and the bytes that it holds."""

    def __init__(self):
        self.waits, self.held, self.peak = collections.Counter(), 0, 0
        self.has_float64 = True  # MPS has not
        self.lost = False  # after a device-side assert

    def caller(self):
        frame = sys._getframe()
        while frame.f_back and not frame.f_code.co_filename.startswith(PACKAGE):
            frame = frame.f_back
        return f"{Path(frame.f_code.co_filename).name}:{frame.f_code.co_name}"

    def note_bytes(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


meter = Meter()


class Backend(backend_registration._DummyBackendModule):
    """What `torch.sim` is."""

    generator, local = torch.Generator(), threading.local()

    def manual_seed(self, seed):
        self.generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    @contextlib.contextmanager
    def device(self, device):
        before, self.local.chosen = self.is_chosen(), True
        try:
            yield
        finally:
            self.local.chosen = before

    def is_chosen(self):
        """Whether this thread has made it the current device."""
        return getattr(self.local, "chosen", False)

    @contextlib.contextmanager
    def drawing(self):
        host = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        try:
            yield
        finally:
            self.generator.set_state(torch.get_rng_state())
            torch.set_rng_state(host)


backend = Backend()
backend_registration._setup_privateuseone_for_python_backend("sim", backend)


# Memory. A storage of the device points into one of the host, which it keeps alive.


def is_sim(value):
    return isinstance(value, torch.Tensor) and value.device == SIM


def host_view(tensor):
    view = torch.empty(0, dtype=tensor.dtype)
    view.set_(tensor.untyped_storage().memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    return view.conj() if tensor.is_conj() else view


def point_at(tensor, host):
    if host.dtype in (torch.float64, torch.complex128) and not meter.has_float64:
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.")
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), SIM, memory.nbytes())
    storage.memory = memory
    meter.note_bytes(memory.nbytes())
    weakref.finalize(storage, meter.note_bytes, -memory.nbytes()).atexit = False
    layout = host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, tensor, storage, *layout)


def adopted(host):
    return point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host.resolve_conj())


# Kernels

READS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "unique_consecutive", "bincount"}
INDEXING = {"index", "_index_put_impl_"}
CTC = {"_ctc_loss", "_ctc_loss_backward"}


def require_one_device(name, tensors):
    """Numbers may come from the host, and so may indexes and the targets of CTC."""
    scalars_may = name not in ("cat", "stack") and not (name.endswith("_") and not is_sim(tensors[0]))
    if name == "copy_" or name in CTC or (name in INDEXING and is_sim(tensors[0])):
        return
    if any(not is_sim(one) and (one.ndim or not scalars_may) for one in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found sim:0 and cpu.")


def waits(name, args):
    if name == "copy_":  # On CUDA an upload waits too, unless it is from pinned memory, as those of `to_device` are.
        return not is_sim(args[0]) or not (is_sim(args[1]) or meter.caller() == "structure.py:moved")
    if name in INDEXING:
        return any(is_sim(index) and index.dtype == torch.bool for index in args[1])
    if name in CTC:  # whose lengths are needed on the host
        return any(map(is_sim, args[2:4] if name == "_ctc_loss" else args[3:5]))
    return name in READS


def require_no_assert(name, args):
    """Two of CUDA's kernels that assert. After that, every kernel raises."""
    if name == "nll_loss_forward":
        meter.lost |= bool((host_view(args[1]) >= args[0].shape[-1]).any())
    elif name == "binary_cross_entropy":
        meter.lost |= not ((host_view(args[0]) - 0.5).abs() <= 0.5).all()
    if meter.lost:
        raise RuntimeError("CUDA error: device-side assert triggered")


def kernel(operator, name, *args, **kwargs):
    leaves, layout = _pytree.tree_flatten((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if any(map(is_sim, tensors)):
        require_one_device(name, tensors)
        require_no_assert(name, args)
        if waits(name, args):
            meter.waits[meter.caller()] += 1
    if name == "_ctc_loss_backward" and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError("ctc_loss_backward_gpu does not have a deterministic implementation.")
    views = {id(one): host_view(one) for one in tensors if is_sim(one)}
    leaves = [torch.device("cpu") if isinstance(one, torch.device) else views.get(id(one), one) for one in leaves]
    host_args, host_kwargs = _pytree.tree_unflatten(leaves, layout)
    with backend.drawing() if torch.Tag.nondeterministic_seeded in operator.tags else contextlib.nullcontext():
        given = operator(*host_args, **host_kwargs)
    own = {id(views.get(id(one), one)): one for one in tensors}
    for one in filter(is_sim, tensors if operator._schema.is_mutable else ()):
        if (view := views[id(one)]).shape != one.shape:  # it was resized
            point_at(one, view)
    return _pytree.tree_map_only(torch.Tensor, lambda one: own[id(one)] if id(one) in own else adopted(one), given)


def operator_called(full_name):
    name, _, overload = full_name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, name), overload or "default"), name


library = torch.library.Library("aten", "IMPL")
ALSO = {"aten::copy_", "aten::convolution", "aten::convolution_backward"}  # which would ask for kernels of the device
for full_name in torch._C._dispatch_get_all_op_names():
    on_cpu = full_name.startswith("aten::") and torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CPU")
    composite = torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CompositeImplicitAutograd")
    if (on_cpu and not composite) or full_name in ALSO:
        operator, name = operator_called(full_name)
        if operator.is_view or name == "set_":
            library.impl(operator, functools.partial(operator.redispatch, CPU_KERNEL), "PrivateUse1")
        else:
            library.impl(operator, functools.partial(kernel, operator, name), "PrivateUse1")


# Autocast, with the commonest entries of CUDA's lists

NARROWED = ["linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "conv1d", "conv2d", "conv_transpose1d", "prelu"]
NARROWED += ["conv_transpose2d.input", "scaled_dot_product_attention", "einsum"]
WIDENED = ["log", "log10", "log1p", "exp", "rsqrt", "pow.Tensor_Scalar", "layer_norm", "group_norm", "softplus"]
WIDENED += ["softmax.int", "log_softmax.int", "sum", "sum.dim_IntList", "mse_loss", "l1_loss", "nll_loss"]
WITHOUT_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)


def cast(value, kind):
    def is_cast(one):
        return is_sim(one) and one.is_floating_point() and one.dtype != torch.float64

    return _pytree.tree_map(lambda one: one.to(kind) if is_cast(one) else one, value)


def autocast_kernel(operator, kind, *args, **kwargs):
    with torch._C._ExcludeDispatchKeyGuard(WITHOUT_AUTOCAST):
        return operator(*cast(args, kind or torch.get_autocast_dtype("sim")), **kwargs)


fallbacks = torch.library.Library("_", "IMPL")
fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for names, kind in [(NARROWED, None), (WIDENED, torch.float32)]:
    for operator, _ in map(operator_called, names):
        library.impl(operator, functools.partial(autocast_kernel, operator, kind), "AutocastPrivateUse1")


# Recurrent layers. cuDNN's are cast to fp16 under any autocast, and have a backward pass only in train mode.


class Crossing(torch.autograd.Function):
    """Takes a tensor to the other side and its gradient back, without a wait."""

    @staticmethod
    def forward(context, tensor, refuses_backward=False):
        context.refuses_backward = refuses_backward
        return host_view(tensor).clone() if is_sim(tensor) else adopted(tensor.detach().clone())

    @staticmethod
    def backward(context, gradient):
        if context.refuses_backward:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        return Crossing.apply(gradient), None


def recurrent_kernel(operator, *args):
    kind = torch.float16 if torch.is_autocast_enabled("sim") else args[0].dtype
    training = args[[argument.name for argument in operator._schema.arguments].index("train")]
    args = cast(args, kind) if torch.is_autocast_enabled("sim") else args
    tensors = [one for one in _pytree.tree_leaves(args) if isinstance(one, torch.Tensor) and one.is_floating_point()]
    require_one_device(operator.__name__, tensors)
    if any(one.dtype != kind for one in tensors):
        raise RuntimeError("The input, the state and the weights of a recurrent layer must have one type.")
    with backend.drawing():
        given = operator(*_pytree.tree_map(lambda one: Crossing.apply(one).float() if is_sim(one) else one, args))
    return tuple(Crossing.apply(one.to(kind), not training) for one in given)


for packet in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu):
    for operator in (packet.input, packet.data):
        for key in ("AutogradPrivateUse1", "PrivateUse1"):
            library.impl(operator, functools.partial(recurrent_kernel, operator), key)


# As with CUDA, `module.to` keeps the parameters that an optimizer already holds.
for key in ("AutogradPrivateUse1", "PrivateUse1"):
    library.impl(aten._has_compatible_shallow_copy_type.default, lambda first, second: True, key)
