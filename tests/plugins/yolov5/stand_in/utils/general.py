import torch


def strip_optimizer(path):
    torch.save(torch.load(path)["model"], path)
