"""The sizes from which `auto` runs each kernel. None of them has been tuned on a GPU."""

#: Elements, for `nonzero` and `masked_select`: the passes over memory outweigh the launches.
SEARCH = 2**22

#: Indices, for `gather` and `index_select`: checking their range inside the kernel saves more than
#: its launch costs.
GATHER = 2**20

#: Elements, for `reshape`, `index` and `index_put_`: torch splits its work to keep 32-bit offsets.
WIDE_OFFSETS = 2**31

#: Tensors, for `stack` and `pack`: one launch and its table cost less than a launch for each.
JOIN = 8
