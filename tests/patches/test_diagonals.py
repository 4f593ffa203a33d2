"""Which calls of `torch.diag` may be fused with the matrix that they are given."""

import ast

import pytest

from tritonsafe._patches import selection


@pytest.mark.parametrize(
    ("body", "are_pairs"),
    [
        ("return torch.diag(giou(a, b))", [False]),
        ("return torch.diag(ops.box_IoU(a, b)[0]), torch.diag(iou(b, a))", [True, False]),
        ("x, _ = iou(a, b); x = torch.diag(x).detach(); return x", [True]),
        ("x = giou(a, b); return 1 - torch.diag(x)", [False]),
        ("x = iou(a, b); return torch.diag(x[0])", []),
        ("return torch.diag(iou(a, b)[1])", []),
        ("return torch.diag(iou(a, b), 1)", []),
        ("return torch.diag(iou(a, b, mode='iof'))", []),
        ("return torch.diag(distance(a, b))", []),
        ("x, union = iou(a, b); return torch.diag(x), union", []),
        ("x, _ = iou(a, b); y = torch.diag(x); return x, y", []),
        ("x, _ = iou(a, b); y = torch.diag(x); x += 1", []),
        ("x, _ = iou(a, b); x = torch.diag(x) / x.max()", []),
        ("x, _ = iou(a, b); a.zero_(); return torch.diag(x)", []),
        ("self.x = iou(a, b); return torch.diag(self.x)", []),
    ],
)
def test_nothing_else_may_read_the_matrix(body, are_pairs):
    (definition,) = ast.parse(f"def loss(a, b): {body}").body
    found = selection.diagonals(definition, "iou", "torch.diag")
    assert [is_pair for _, _, is_pair in found] == are_pairs
