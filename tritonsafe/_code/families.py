"""The names that the guard acts on, in families that share a fault."""

from __future__ import annotations


def _with_in_place(names: str) -> tuple[str, ...]:
    return tuple(f"{name}{suffix}" for name in names.split() for suffix in ("", "_"))


#: A `-1` in the shape of an empty tensor.
RESHAPES = ("view", "reshape", "unflatten")

#: A mask of over INT_MAX elements.
SEARCHES = ("nonzero", "argwhere", "where", "masked_select")

#: An index or mask on another device. A test holds this against torch's own list of ops.
#: `embedding` is left out, because its tensor is a model's weights.
INDEXED = (
    *_with_in_place("index_add index_copy index_fill index_put index_reduce put"),
    *_with_in_place("masked_fill masked_scatter scatter scatter_add scatter_reduce"),
    *("gather", "index_select", "masked_select", "take", "take_along_dim"),
    *("repeat_interleave", "tensor_split", "where"),
)

#: A float bound for integers. The forms that are not in place have the fault only with `out=`.
CLAMPS = _with_in_place("clamp clamp_max clamp_min clip")

#: These have no right answer for too little input, and get a note.
REDUCTIONS = ("max", "min", "amax", "amin", "aminmax", "argmax", "argmin", "median", "nanmedian")
RANKINGS = ("topk", "kthvalue")
JOINS = (
    *("cat", "concat", "concatenate"),
    *("stack", "vstack", "hstack", "dstack", "row_stack", "column_stack"),
)

CALLS = frozenset(
    (*RESHAPES, *SEARCHES, *INDEXED, *CLAMPS, *REDUCTIONS, *RANKINGS, *JOINS, "mean", "load")
)

#: Names that NumPy has dropped, and that were only another name for something that is still there.
NUMPY_RENAMED = {
    **{name: f"builtins.{name}" for name in ("bool", "complex", "float", "int", "object", "str")},
    "long": "builtins.int",
    "unicode": "builtins.str",
    **dict.fromkeys(("Inf", "Infinity", "infty", "PINF"), "numpy.inf"),
    "NaN": "numpy.nan",
    "bool8": "numpy.bool_",
    "float_": "numpy.float64",
    "complex_": "numpy.complex128",
    "int0": "numpy.intp",
    "uint0": "numpy.uintp",
    "string_": "numpy.bytes_",
    "unicode_": "numpy.str_",
    "alltrue": "numpy.all",
    "sometrue": "numpy.any",
    "product": "numpy.prod",
    "cumproduct": "numpy.cumprod",
    "round_": "numpy.round",
    "mat": "numpy.asmatrix",
    "row_stack": "numpy.vstack",
    "trapz": "numpy.trapezoid",
}
