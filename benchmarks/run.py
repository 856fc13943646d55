"""Prints the tables of docs/benchmarks.md: `python benchmarks/run.py [section ...] [--device cuda]`."""

import argparse
import os

# One thread for every library; set before they load.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", NPROC="1", JAX_PLATFORMS="cpu")


def draw(times, file):
    from matplotlib import pyplot

    names = sorted(times, key=times.get, reverse=True)
    figure, axes = pyplot.subplots(figsize=(6.4, 3.4), layout="constrained")
    colours = ["tab:orange" if "gradswap" in name else "0.65" for name in names]
    axes.bar_label(
        axes.barh(names, [times[name] / 1e3 for name in names], color=colours),
        fmt="%.1f",
        padding=3,
    )
    axes.set(
        xlabel="forward plus backward, ms",
        title="A spike with an arctangent gradient, 4,000,000 elements",
    )
    axes.title.set_fontsize(10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=120)


def main():
    import black_boxes
    import core
    import models
    import numpy_gradients
    import operations
    import solvers
    import torch
    from timing import use_device

    sections = {
        each.__name__: each
        for module in (core, operations, black_boxes, solvers, numpy_gradients, models)
        for each in module.SECTIONS
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(sections)}")
    parser.add_argument("--chart", help="where to draw the `fused` section")
    parser.add_argument("--device", default="cpu", help="for all sections but those on NumPy code")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, float32, one thread, {arguments.device}")
    for name in arguments.sections or sections:
        torch.manual_seed(0)
        on_host = sections[name].__module__ in ("black_boxes", "solvers", "numpy_gradients")
        use_device("cpu" if on_host else arguments.device)
        sections[name]()
    if arguments.chart:
        draw(core.CHART, arguments.chart)


if __name__ == "__main__":
    main()
