"""CUDA's results, for the simulated GPU: its ties, its order of sums, and its autocast.

Stock code under this is the oracle for what only a GPU runs. It follows torch's source, and has not
been compared with a GPU. Functions such as `log` are correctly rounded here, where CUDA's are only
close. What matters is that, as there, an element's bits do not depend on its place.
"""

import re

import torch

_ENTROPIES = "binary_cross_entropy", "binary_cross_entropy_with_logits"
_BY_PLACE = "pow", "sigmoid", "log", "exp", "atan", "cos", "sin", *_ENTROPIES

_AUTOCAST_TO_FLOAT32 = re.compile(
    "acos|asin|cosh|erfinv|exp|expm1|log|log10|log2|log1p|reciprocal|rsqrt|sinh|tan|pow|__r?pow__|"
    "square|softplus|binary_cross_entropy_with_logits|cdist|logsumexp|prod|softmax|log_softmax|"
    "cumprod|cumsum|sum|norm|l1_loss|smooth_l1_loss|mse_loss|nll_loss|cross_entropy|kl_div|"
    "layer_norm|group_norm|__rdiv__|__rtruediv__|interpolate|grid_sample|nms"
)
_AUTOCAST_TO_HALF = {
    *("conv1d", "conv2d", "conv_transpose2d", "linear", "matmul", "__matmul__", "mm", "bmm"),
    *("addmm", "baddbmm", "einsum", "scaled_dot_product_attention", "multi_head_attention_forward"),
}

#: Larger tensors are widened a part at a time.
_LARGE = 2**24


def _is_floating(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def _converted(x, dtype):
    """torch's `tree_map` would hold large tensors in a cycle."""
    if isinstance(x, tuple):
        return tuple(_converted(item, dtype) for item in x)
    return x.to(dtype) if _is_floating(x) else x


def _top_k(x, k, dim=-1, largest=True, sorted=True):
    """By the values' bits, so that -0.0 is below 0.0, and then by the lowest index."""
    bits = x.float().contiguous().view(torch.int32).long()
    keys = torch.where(bits < 0, -(bits & 0x7FFFFFFF) - 1, bits).masked_fill(x.isnan(), 2**32)
    order = keys.sort(dim=dim, descending=largest, stable=True).indices
    chosen = order.narrow(dim, 0, k).contiguous()
    return x.gather(dim, chosen), chosen


def _threads_per_row(length, rows):
    """A block has up to 512 threads, and is widened if there are too few rows to fill it."""
    across, down = (min(1 << (n.bit_length() - 1), 512) for n in (length, rows))
    return min(across, 512 // min(down, 512 // min(across, 32)))


def _sum(x, dims, keepdim=False):
    """Each thread has four accumulators, and then the threads are added in halves."""
    (dim,) = dims
    rows = x.movedim(dim, -1).reshape(-1, x.shape[dim]).float()
    is_shared = x.stride(dim) == 1 or len(rows) == 1
    threads = _threads_per_row(x.shape[dim], len(rows)) if is_shared else 1
    padded = torch.nn.functional.pad(rows, (0, -rows.shape[1] % (4 * threads)))
    sums = sum(sum(padded.view(len(rows), -1, 4, threads).unbind(1)).unbind(1))
    while sums.shape[1] > 1:
        sums = torch.add(*sums.chunk(2, 1))
    found = sums.view(x.movedim(dim, -1).shape[:-1]).to(x.dtype)
    return found.unsqueeze(dim) if keepdim else found


def _in_float64(op, args, kwargs):
    """Rounded once. This also stands in for the float16 ops that older CPUs' torch lacks."""
    dtypes = [x.dtype for x in args if _is_floating(x)]
    dtype = torch.promote_types(dtypes[0], dtypes[min(1, len(dtypes) - 1)])
    found = op(*_converted(args, torch.float64), **kwargs)
    if op._schema.name.endswith("_"):
        return args[0].copy_(found)
    return _converted(found, dtype)


def _elementwise(op, args, kwargs):
    shapes = {x.shape for x in args if isinstance(x, torch.Tensor)}
    shape = shapes.pop()
    if shapes or shape.numel() <= _LARGE or shape[0] == 1:
        return _in_float64(op, args, kwargs)
    halves = (x.chunk(2) if isinstance(x, torch.Tensor) else (x, x) for x in args)
    found = [_elementwise(op, half, kwargs) for half in zip(*halves)]
    return args[0] if op._schema.name.endswith("_") else torch.cat(found)


def run(op, args, kwargs):
    """One of the dispatcher's ops."""
    name = op.__name__.split(".")[0]
    if name == "topk" and 0 <= args[1] <= args[0].shape[(*args, -1)[2]]:
        return _top_k(*args, **kwargs)
    if op is torch.ops.aten.sum.dim_IntList and _is_floating(args[0]) and not kwargs:
        dims = args[1] or ()
        if len(dims) == 1 and args[0].numel() and args[0].shape[dims[0]] < 128:
            return _sum(*args)
    if name == "_cdist_forward" and args[2] == 1 and args[0].shape[-1] == 4:
        a, b, c, d = (args[0][..., None, :] - args[1][..., None, :, :]).abs().unbind(-1)
        return (a + c) + (b + d)  # a thread for each term, and then the threads in halves
    if name.rstrip("_") in _BY_PLACE and any(map(_is_floating, args)):
        return _elementwise(op, args, kwargs)
    try:
        return op(*args, **kwargs)
    except RuntimeError as error:
        if "not implemented for 'Half'" not in str(error):
            raise
    return _in_float64(op, args, kwargs)


def _cast(x, dtype):
    if type(x) in (tuple, list):
        return type(x)(_cast(item, dtype) for item in x)
    if type(x) is dict:
        return {name: _cast(item, dtype) for name, item in x.items()}
    return x.to(dtype) if _is_floating(x) and x.dtype != torch.float64 else x


def _autocast_dtype():
    if hasattr(torch, "get_autocast_dtype"):
        return torch.get_autocast_dtype("cuda")
    return torch.get_autocast_gpu_dtype()


def autocast_call(function, args, kwargs):
    """One of torch's functions, under CUDA's autocast."""
    name = getattr(function, "__name__", "")
    if name == "binary_cross_entropy":
        raise RuntimeError("binary_cross_entropy is unsafe to autocast")
    if name in _AUTOCAST_TO_HALF:  # as tensor cores do, it multiplies halves and adds floats
        args, kwargs = _cast(_cast((args, kwargs), _autocast_dtype()), torch.float32)
        return _cast(function(*args, **kwargs), _autocast_dtype())
    if name == "roi_align":  # torchvision's rule
        return function(*_cast(args, torch.float32), **kwargs).to(args[0].dtype)
    if _AUTOCAST_TO_FLOAT32.fullmatch(name):
        args, kwargs = _cast((args, kwargs), torch.float32)
    return function(*args, **kwargs)
