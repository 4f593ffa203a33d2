import numpy as np


def compute_ap(recall, precision):
    return (np.trapz(precision, recall),)
