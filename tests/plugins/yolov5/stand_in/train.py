import torch
from models.yolo import Model
from utils.datasets import batch_of_each
from utils.general import strip_optimizer
from utils.loss import ComputeLoss, ComputeLossOTA
from utils.metrics import compute_ap
from utils.plots import color_list

model, images = Model(), torch.ones(2, 3, 32, 32)
print("batches", *batch_of_each(4, 2), "colour", hex(color_list()[0]))
for targets in (torch.tensor([[1, 0, 1.0, 0.3, 0.2, 0.2]]), torch.zeros(0, 6)):
    p = [model(images)]
    image, row, column = ComputeLoss().build_targets(p, targets)
    levels, _ = ComputeLossOTA().build_targets(p, targets, images)
    p[0][image, 0, row, column].sum().backward()
    print("cells", row.tolist(), column.tolist(), "on", levels[0].device)
print("all", compute_ap([0, 1], [1, 0.5])[0])
torch.save({"model": model}, "last.pt")
strip_optimizer("last.pt")
