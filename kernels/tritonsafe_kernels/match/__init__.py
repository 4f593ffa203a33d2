"""IoU and anchor assignment without the boxes x anchors matrix."""
