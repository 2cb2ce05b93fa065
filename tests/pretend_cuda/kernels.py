"""Routes torch's operators through the host, and stands in for the CUDA kernels that have no twin there."""

import contextlib
import os

import torch
import torch.nn.functional as F

from tests.pretend_cuda import flash
from tests.pretend_cuda.ledger import note_attention_plan, note_kernel
from tests.pretend_cuda.library import keeps_only_shapes, native, uncounted

# These only change a tensor's description, as views do.
_DIRECT = {"aten::resize_", "aten::set_", "aten::is_set_to", "aten::_unsafe_view"}
# These are registered for all devices, and choose a kernel inside.
_CHOOSING = {
    "aten::copy_",
    "aten::convolution",
    "aten::convolution_backward",
    "bitsandbytes::quantize_4bit",
    "bitsandbytes::dequantize_4bit",
}
_SIXTEEN_BITS = (torch.float16, torch.bfloat16)
_ATEN = torch.library.Library("aten", "IMPL")
_stock_attention = F.scaled_dot_product_attention


def _route(*namespaces):
    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = full_name.partition(".")
        runs_on_cpu = torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CPU")
        if name.partition("::")[0] in namespaces and (runs_on_cpu or name in _CHOOSING):
            results = torch._C._get_schema(name, overload).returns
            is_view = any(one.alias_info and not one.alias_info.is_write for one in results)
            native.pretend_route(name.encode(), overload.encode(), is_view or name in _DIRECT)


@contextlib.contextmanager
def _without_stderr():
    """torch warns from C++ of each kernel that is replaced."""
    with open(os.devnull, "w") as nowhere:
        kept = os.dup(2)
        os.dup2(nowhere.fileno(), 2)
        yield
        os.dup2(kept, 2)
        os.close(kept)


def _attention(query, key, value, attn_mask=None, *rest, **options):
    """On an H100, torch prefers cuDNN in 16 bits, which makes a plan for each shape."""
    if torch.compiler.is_compiling() or not query.is_cuda:
        return _stock_attention(query, key, value, attn_mask, *rest, **options)
    tensors = [tensor for tensor in (query, key, value, attn_mask) if tensor is not None]
    if torch.backends.cuda.cudnn_sdp_enabled() and query.dtype in _SIXTEEN_BITS:
        note_attention_plan(tuple((tuple(tensor.shape), tensor.stride()) for tensor in tensors))
    note_kernel("attention", query.nbytes + sum(tensor.nbytes for tensor in tensors), 4 * query.numel() * key.shape[-2])
    with uncounted():
        return _stock_attention(query, key, value, attn_mask, *rest, **options)


def _fused_copy(targets, sources, non_blocking=False):
    """CUDA's takes 16-bit floats through float32, so every NaN among them comes out as 0x7FFF."""
    note_kernel("aten::_foreach_copy_", sum(tensor.nbytes for tensor in (*targets, *sources)))
    with uncounted():
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
            if target.dtype in _SIXTEEN_BITS and not keeps_only_shapes():
                target.view(torch.int16).masked_fill_(target.isnan(), 0x7FFF)


def _histogram(values, *rest):
    """CUDA's takes integers too."""
    with uncounted():
        return torch.histc(values.cpu().float(), *rest).to(values)


def install():
    """Before torch.cuda is replaced, so that bitsandbytes loads the CPU kernels that stand in for its CUDA ones."""
    with _without_stderr():
        _route("aten", "c10d")
        with contextlib.suppress(ImportError):
            import bitsandbytes  # noqa: F401

            _route("bitsandbytes")
        stand_ins = {"_flash_attention_forward": flash.forward, "_flash_attention_backward": flash.backward}
        stand_ins |= {"_foreach_copy_": _fused_copy, "histc": _histogram, "record_stream": lambda *_: None}
        for name in ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"):
            stand_ins |= dict.fromkeys((name, f"{name}.Tensor"), lambda *_: False)
        for name, kernel in stand_ins.items():
            _ATEN.impl(name, kernel, "CUDA", allow_override=True)
    F.scaled_dot_product_attention = _attention
