"""No false alarm on torchvision's operators. `make matrix ROWS=torchvision` runs this file."""

import pytest
import torch
import torchvision
from audit_operators import randn

from opwright import audit

ops = torch.ops.torchvision
IMAGES = randn(2, 8, 10, 12)
ROIS = torch.tensor([[0, 1.2, 0.7, 7.9, 8.1], [1, 2.5, 3.1, 10.2, 6.6], [1, 0.3, 4.4, 5.5, 8.8]])
CORNERS = 10 * randn(9, 2).sigmoid()
BOXES = torch.cat([CORNERS, CORNERS + 1 + 5 * randn(9, 2, seed=1).sigmoid()], 1)
DEFORM = randn(2, 4, 7, 8), randn(6, 4, 3, 3), randn(2, 18, 5, 6), randn(2, 9, 5, 6).sigmoid()

CASES = [
    (ops.roi_align.default, (IMAGES, ROIS, 1.0, 2, 3, 2, True)),
    (ops.roi_pool.default, (IMAGES, ROIS, 1.0, 2, 3)),
    (ops.ps_roi_align.default, (IMAGES, ROIS, 1.0, 2, 2, 2)),
    (ops.ps_roi_pool.default, (IMAGES, ROIS, 1.0, 2, 2)),
    (ops.nms.default, (BOXES, randn(9, seed=2), 0.3)),
    (ops.deform_conv2d.default, (*DEFORM, randn(6), 1, 1, 0, 0, 1, 1, 1, 1, True)),
    (torchvision.ops.roi_align, (IMAGES, ROIS, (2, 3))),
    (torchvision.ops.box_iou, (BOXES, BOXES[:5] + 1)),
]


@pytest.mark.parametrize(("op", "sample"), CASES, ids=[op.__name__ for op, _ in CASES])
def test_operator_passes(op, sample):
    report = audit(op, [sample], purpose="training")
    assert report.ok, report
    assert report.outcomes["layouts"] == report.outcomes["sizes"] == "passed"
