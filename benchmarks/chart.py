"""Draws the comparison with peers."""

from matplotlib.figure import Figure

PANELS = [
    ("queued", "Queued ops, thousands/s", 1e-3, "{:.1f}"),
    ("round_trip", "Round trip, µs (less is better)", 1e6, "{:.0f}"),
    ("up", "128 MiB up, GB/s", 1e-9, "{:.2f}"),
    ("down", "128 MiB down, GB/s", 1e-9, "{:.2f}"),
]


def draw(rows: list[tuple[str, bool, dict[str, float]]], file: str) -> None:
    """Each row is a name, whether it is ours, and its figures."""
    figure = Figure((13, 3.6), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharey=True)
    names = [name for name, _, _ in rows]
    colours = ["#1f6feb" if is_ours else "#9aa4ae" for _, is_ours, _ in rows]
    for panel, (key, title, scale, style) in zip(panels, PANELS, strict=True):
        values = [figures.get(key, 0) * scale for _, _, figures in rows]
        bars = panel.barh(names, values, color=colours)
        panel.bar_label(bars, [style.format(each) if each else "" for each in values], padding=3)
        panel.set(title=title, xticks=[], xlim=(0, max(values) * 1.25))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(length=0)
    panels[0].invert_yaxis()
    figure.savefig(file, dpi=100)
