"""The algorithms, checks and rows that several frameworks share.

The frameworks' top-k assigners build boxes x anchors tensors, in which nearly every entry is for a
pair that is far apart. Our sparse assigners list the other pairs, with ops that only find, select
and compare. All arithmetic stays in torch, so that it rounds as stock's does. Where stock measures
every pair, NaN and huge numbers reach pairs that are not listed, so such a call goes to stock.

On a GPU the time goes on launches and host syncs, so a fused assigner is offered each call first.
It declines one with NaN, a huge number or a label out of range. RTMDet's and SimOTA's also decline
an image with too few anchors near its boxes, or with half-precision IoUs well above 1.
"""
