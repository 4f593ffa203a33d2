"""Each family's algorithm, probes and memory model. No `memory` module imports torch.

A family is an algorithm that several codebases share. It has one model of the stock code's memory,
which a patch asks with the shapes of a call, and `scan` with the labels.

The top-k assigners of the frameworks build boxes x anchors tensors, in which nearly every entry is
for a pair that is far apart. Ours list the other pairs, with ops that only find, select and
compare. All arithmetic stays in torch, so that it rounds as stock's does. Where stock measures
every pair, NaN and huge numbers reach pairs that are not listed, so such a call goes to stock.

On a GPU the time goes on launches and host syncs, so a fused adapter goes in front of the one on
lists. It has its own probes and trials, in which it is compared with stock and not with the lists.
"""
