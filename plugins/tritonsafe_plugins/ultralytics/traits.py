"""The rules in which releases and subclasses of `TaskAlignedAssigner` differ.

`known.json` has those of each known function, and `probing.rule_sets` finds those of any other.
"""

#: It takes the IoU of every pair, and not only of those whose anchor is in the box.
COMPARES_ALL_PAIRS = "compares_all_pairs"
#: It takes the powers of a list of pairs, and not of a matrix, which rounds differently on a CPU.
LISTS_PAIRS = "lists_pairs"
#: The method that gives its overlaps. Before 8.0.235 it has neither.
CALLS_IOU_CALCULATION = "calls_iou_calculation"
CALLS_PAIR_OVERLAPS = "calls_pair_overlaps"
#: `pair_overlaps` is also given the scores and labels, as by YOLO26's segment assigner.
PASSES_SCORES = "passes_scores"
#: A box keeps only the levels that suit its size, as in the pose assigner.
KEEPS_LEVELS = "keeps_levels"

#: From 8.4, a side that is so short that it could miss all anchors is made longer.
GROWS_UNDER_TWO_CELLS = "grows_under_two_cells"
GROWS_UNDER_A_CELL = "grows_under_a_cell"
#: Those two, the newest first.
GROWTH = GROWS_UNDER_TWO_CELLS, GROWS_UNDER_A_CELL
#: 8.4.8 to 8.4.38 grow the caller's rotated boxes, so that the targets grow too.
GROWS_IN_PLACE = "grows_in_place"

#: The boxes have an angle. Their traits of growth are their own, and have this prefix.
ROTATED = "rotated"
OF_ROTATED = "rotated_"

#: `bbox_iou` adds its epsilon to the union last. Only the fused assigner needs to know.
ADDS_EPS_LAST = "adds_eps_last"
