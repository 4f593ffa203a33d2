import numpy as np


def batch_of_each(count, size):
    return (np.arange(count) / size).astype(np.int)
