"""A fork that works in its own way is left alone by the patches for its parent's faults.

The forks have only the names that the rows look for, so no framework is needed.
"""

from support import processes

FORKS = {
    "mmdet/__init__.py": "",
    "mmdet/models/layers/bbox_nms.py": """
        def fast_nms(multi_bboxes, multi_scores, multi_coeffs, score_thr, iou_thr, top_k, max_num=-1):
            return multi_bboxes.view(-1, len(multi_bboxes)) if len(multi_bboxes) else "none"
    """,
    "mmdet/models/roi_heads/mask_heads/mask_point_head.py": """
        import torch

        class MaskPointHead:
            loss_point = torch.nn.L1Loss()

            def loss_and_target(self, a, b):
                return self.loss_point(a, b), self.loss_point.reduction
    """,
    "utils/__init__.py": "",
    "utils/loss.py": "def build_targets(hyp): return hyp['anchor_t']",
    "utils/plots.py": """
        from types import SimpleNamespace

        cycle = SimpleNamespace(by_key=lambda: {"color": [(0.5, 0.25, 1.0)]})
        plt = SimpleNamespace(rcParams={"axes.prop_cycle": cycle})

        def color_list():
            return [[int(255 * x) for x in own] for own in plt.rcParams["axes.prop_cycle"].by_key()["color"]]
    """,
    "train.py": """
        import torch
        from mmdet.models.layers.bbox_nms import fast_nms
        from mmdet.models.roi_heads.mask_heads.mask_point_head import MaskPointHead
        from utils.plots import color_list

        print(fast_nms(torch.ones(0, 4), torch.ones(0, 3), torch.ones(0, 8), 0.1, 0.5, 9))
        print(MaskPointHead().loss_and_target(torch.ones(2), torch.zeros(2)), color_list())
    """,
}


def test_it_keeps_its_results_and_has_no_repair(tmp_path):
    folder = processes.write(tmp_path, FORKS)
    stock = processes.python("train.py", cwd=folder, TRITONSAFE_DISABLE=1)
    ours = processes.python("train.py", cwd=folder, TRITONSAFE_ON_REPAIR="raise")
    assert ours.stdout == stock.stdout and stock.stdout.startswith("none\n")
    assert "is protecting" in ours.stderr
