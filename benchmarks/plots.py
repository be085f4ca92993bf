"""Results as a picture."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.tables import RIVAL_NAMES, Result, label, work


def plot(results: list[Result], path: Path) -> None:
    groups: dict[str, list[Result]] = {}
    for result in sorted(results, key=lambda r: (work(r), r["dtype"], r["output_mb"])):
        groups.setdefault(work(result), []).append(result)
    figure = Figure(
        figsize=(7.5, 0.9 + 0.5 * len(groups) + 0.27 * len(results)), layout="constrained"
    )
    heights = [len(group) + 0.5 for group in groups.values()]
    axes = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for ax, (title, group) in zip(axes, groups.items(), strict=True):
        for (rival, name), marker in zip(RIVAL_NAMES.items(), "os^D|", strict=True):
            rows = {y: r["versus"][rival] for y, r in enumerate(group) if rival in r["versus"]}
            (points,) = ax.plot(
                [v["ratio"] for v in rows.values()],
                list(rows),
                marker,
                label=name,
                markersize=10 if marker == "|" else 6,
                markeredgewidth=2,
            )
            for y, v in rows.items():
                ax.plot([v["low"], v["high"]], [y, y], color=points.get_color(), alpha=0.5)
        ax.axvline(1, color="black", linewidth=0.8)
        ax.set_yticks(range(len(group)), [label(r) for r in group], fontsize=9)
        ax.set(title=title, xscale="log", ylim=(len(group) - 0.4, -0.6))
        ax.grid(axis="y", alpha=0.3)
    left, right = axes[-1].get_xlim()
    ticks = [t for t in (0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10) if left <= t <= right]
    axes[-1].set_xticks(ticks, [f"{t:g}" for t in ticks])
    axes[-1].minorticks_off()
    axes[-1].set_xlabel("our time over theirs: left of the line, we are faster")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=160)
