"""The device ``"strict"``, which computes on the CPU and refuses what CUDA refuses.

That is: mixed devices (but for 0-d CPU operands and CPU indices), ``.numpy()``, integer matrix products and CPU
generators. There are two of it. It convolves in TF32 unless cuDNN is told not to, sums scattered values in any
order, and rounds a half-precision row by its place.
It has a random stream of its own, and autocast. ``RULES.like_mps`` adds MPS's limits. ``WAITS`` counts, by
our source line, the calls that would wait for a GPU, and ``RESEEDED`` lists those that would disturb cuDNN's dropout.
"""

import collections
import contextlib
import sys
import types

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from tests.support.rounding import like_a_gpu

aten = torch.ops.aten
RULES = types.SimpleNamespace(like_mps=False, current=0, own=0)
WAITS = collections.Counter()
RESEEDED = []
_generator = torch.Generator().manual_seed(1234)


class _Module(_DummyBackendModule):
    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        RESEEDED.append("set_rng_state")
        _generator.set_state(state)

    def manual_seed_all(self, seed):
        RESEEDED.append("manual_seed")
        _generator.manual_seed(seed)

    manual_seed = manual_seed_all

    @contextlib.contextmanager
    def device(self, device):
        before, RULES.current = RULES.current, torch.device(device).index or 0
        try:
            yield
        finally:
            RULES.current = before

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


_setup_privateuseone_for_python_backend("strict", _Module())
torch.autograd.set_multithreading_enabled(False)  # a device thread that holds Python objects can abort at exit
DEVICE, SECOND, CPU = torch.device("strict", 0), torch.device("strict", 1), torch.device("cpu")

_MATMULS = {aten.mm, aten.bmm, aten.addmm, aten.addmm_, aten.baddbmm, aten.mv, aten.addmv, aten.dot}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten._unique2}


def _wait():
    frame = sys._getframe()
    while frame and "explainmetrics" not in frame.f_globals.get("__name__", ""):
        frame = frame.f_back
    if frame:
        WAITS[f"{frame.f_globals['__name__']}:{frame.f_lineno}"] += 1


class Strict(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner, device=DEVICE):
        if inner.dtype == torch.float64 and RULES.like_mps:
            raise TypeError("MPS has no float64.")
        self = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=DEVICE
        )
        self._host, self._place = inner, device
        return self

    @property
    def device(self):
        """Autograd takes only one device of a Python backend, so the second is known to Python alone."""
        return self._place

    @property
    def is_mps(self):
        return RULES.like_mps

    def __repr__(self):
        return f"Strict({self._host!r})"

    def __format__(self, spec):
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def new_tensor(self, *args, **kwargs):
        return super().new_tensor(*args, **kwargs).to(self.device)

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert strict:0 device type tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        if getattr(self, "_is_param", False):
            copy._is_param = True
        return memo.setdefault(id(self), copy)

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, op, _types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})


def _check(op, args, kwargs):
    kind, tensors = op.overloadpacket, [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    host = [x for x in tensors if not isinstance(x, Strict)]
    if kind is aten.copy_:
        return _wait() if host else None
    if len({x.device for x in tensors if isinstance(x, Strict) and x.ndim}) > 1 and not _is_in_backward():
        raise RuntimeError(f"Expected all tensors to be on the same device, but found strict:0 and strict:1! ({op})")
    if kind is aten._pack_padded_sequence:
        if isinstance(args[1], Strict):
            raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor")
        return None
    if kind in _INDEXING:
        if not isinstance(args[0], Strict) and any(isinstance(i, Strict) for i in args[1]):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        if any(i is not None and (i.dtype == torch.bool or not isinstance(i, Strict)) for i in args[1]):
            _wait()
        host = [x for x in host if not any(x is i for i in args[1])]
    written = op._schema.is_mutable and args and isinstance(args[0], torch.Tensor) and not isinstance(args[0], Strict)
    scalars_pass = kind not in (aten.cat, aten.stack) and kind not in _MATMULS
    if written or any(x.ndim or not scalars_pass for x in host):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found strict:0 and cpu! ({op})")
    if kind in _MATMULS and not tensors[0].is_floating_point():
        raise RuntimeError(f'"addmm_cuda" not implemented for {tensors[0].dtype}')
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'strict' device type for generator but found 'cpu'")
    if kind in _WAITING:
        _wait()


@contextlib.contextmanager
def _own_stream():
    host = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host)


def _in_tf32(x):
    """With 10 bits of mantissa."""
    if x.dtype != torch.float32:
        return x
    return ((x.detach().contiguous().view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)


def _run(op, args, kwargs):
    kind = op.overloadpacket
    if op.namespace == "aten":
        if op.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):  # arrives whole in inference mode
            return op.decompose(*args, **kwargs)
        if kind is not aten._to_copy:
            _check(op, args, kwargs)
    target = kwargs.get("device") or DEVICE
    places = [target, *(x.device for x in tree_leaves(args) if isinstance(x, Strict))]
    if kind is aten._to_copy and isinstance(args[0], Strict) != (target.type == "strict"):
        _wait()
    given = {}

    def unwrap(x):
        if isinstance(x, torch.Tensor):
            given[id(inner := getattr(x, "_host", x))] = x
            return inner
        return CPU if isinstance(x, torch.device) and x.type == "strict" else x

    plain, named = tree_map(unwrap, (args, kwargs))
    if RULES.like_mps and kind in (aten.index_add_, aten.scatter_add_) and plain[3].dtype == torch.long:
        raise RuntimeError("MPS cannot add int64 by index before torch 2.9.")
    if kind in (aten.convolution, aten.convolution_backward) and torch.backends.cudnn.allow_tf32 and not RULES.like_mps:
        plain = [
            _in_tf32(x) if number < (2 if kind is aten.convolution else 3) else x for number, x in enumerate(plain)
        ]
    random = torch.Tag.nondeterministic_seeded in op.tags
    # Inner tensors are never inference tensors: the wrappers carry that state.
    inference = kind is aten.copy_ and any(x.is_inference() for x in given.values() if not isinstance(x, Strict))
    with torch.inference_mode(inference), torch.no_grad(), _own_stream() if random else contextlib.nullcontext():
        result = like_a_gpu(op, plain, named)
    if target.type != "strict":
        return result.clone()  # an inference tensor, in inference mode

    def wrap(x):
        if not isinstance(x, torch.Tensor):
            return x
        if id(x) in given and (op._schema.is_mutable or op.namespace != "aten"):
            outer = given[id(x)]
            if isinstance(outer, Strict) and (outer.shape, outer.stride()) != (x.shape, x.stride()):
                with torch._C._DisableTorchDispatch():  # resize_, squeeze_, out=
                    meta = torch._C.DispatchKeySet(torch._C.DispatchKey.Meta)
                    aten.resize_.default.redispatch(meta, outer, [x.untyped_storage().nbytes()])
                    aten.as_strided_.default.redispatch(meta, outer, x.shape, x.stride(), x.storage_offset())
            return outer
        with torch.inference_mode(args[0].is_inference()) if op.is_view else contextlib.nullcontext():
            return Strict(x, SECOND if SECOND in places else DEVICE)

    return (wrap(result[0]), result[1]) if kind is aten._pack_padded_sequence else tree_map(wrap, result)


def _is_in_backward():
    return torch._C._current_graph_task_id() != -1


class _Moved(torch.autograd.Function):
    @staticmethod
    def forward(context, x, device):
        context.origin = x.device
        return Strict(x._host.clone(), device)

    @staticmethod
    def backward(context, gradient):
        return Strict(gradient._host.clone(), context.origin), None


def _to(x, *args, _plain=torch.Tensor.to, **kwargs):
    device = getattr(args[0], "device", args[0]) if args else kwargs.get("device")
    is_second = bool(args) and isinstance(args[0], torch.device) and args[0] == SECOND
    result = _plain(x, *((DEVICE, *args[1:]) if is_second else args), **kwargs)
    return _Moved.apply(result, device) if device in (DEVICE, SECOND) and result.device != device else result


torch.Tensor.to = _to


_backend = torch.library.Library("aten", "IMPL", "PrivateUse1")
for _op in (
    *(aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, aten.eye.m, aten.randperm.default),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step, aten.linspace.default, aten.copy_.default),
):
    _backend.impl(_op, lambda *args, _op=_op, **kwargs: _run(_op, args, kwargs))


def _lstm_cell(inputs, hidden, cell, input_bias=None, hidden_bias=None):
    i, f, g, o = (inputs + hidden + (0 if input_bias is None else input_bias + hidden_bias)).chunk(4, 1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


_autograd = torch.library.Library("aten", "IMPL", "AutogradPrivateUse1")
_autograd.impl(aten._thnn_fused_lstm_cell.default, _lstm_cell)  # it has no CPU kernel

# CUDA's autocast lists, in short.
_autocast = torch.library.Library("aten", "IMPL", "AutocastPrivateUse1")
_others = torch.library.Library("_", "IMPL", "AutocastPrivateUse1")
_others.fallback(torch.library.fallthrough_kernel)


def _cast(op, low):
    def kernel(*args, **kwargs):
        dtype = torch.get_autocast_dtype("strict") if low else torch.float32

        def cast(x):
            return x.to(dtype) if isinstance(x, Strict) and x.is_floating_point() and x.dtype != torch.float64 else x

        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
            return op(*tree_map(cast, args), **kwargs)

    _autocast.impl(op, kernel)


for _name in ("linear", "conv1d", "conv2d", "conv3d", "matmul", "mm", "bmm", "addmm", "mv"):
    _cast(getattr(aten, _name).default, low=True)
for _op in (aten.exp.default, aten.log.default, aten.log2.default, aten.softplus.default, aten.sum.dim_IntList,
            aten.softmax.int, aten.log_softmax.int, aten.layer_norm.default, aten.pow.Tensor_Scalar):  # fmt: skip
    _cast(_op, low=False)
