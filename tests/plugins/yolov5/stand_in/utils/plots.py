import matplotlib.pyplot as plt


def color_list():
    return [int(name[1:], 16) for name in plt.rcParams["axes.prop_cycle"].by_key()["color"]]
