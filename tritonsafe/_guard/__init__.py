"""The guard: repairs for code that has no hand-written patch. docs/guard.md is the guide.

It compiles a function again from its source, as `_code.risky_sites` describes, and swaps the
function's `__code__`. Line numbers, closures, aliases and pickling stay as they were, and
TorchScript reads the original source.

Two simpler designs do not work. Assigning `torch.Tensor.__getitem__` breaks
`torch.tensor([zero_dim_tensor, ...])`, even once undone. `TorchFunctionMode` never sees `x[mask]`
on torch 1.13 and 2.1, the versions that these crashes are reported from.
"""
