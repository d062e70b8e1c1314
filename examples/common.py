"""The options and the plotting that the examples share."""

import argparse

import matplotlib.pyplot as plt


def parser(description, picture):
    options = argparse.ArgumentParser(description=description.splitlines()[0])
    options.add_argument("--picture", default=picture, help="where to save the picture")
    options.add_argument("--brief", action="store_true", help="train for a few steps only")
    return options


def panels(count):
    """A row of axes."""
    size = 4.2 * count + 0.5, 3.6
    return plt.subplots(1, count, figsize=size, layout="constrained", squeeze=False)[1][0]


def save_picture(path):
    plt.savefig(path, dpi=90)
    print(f"Saved {path}")
