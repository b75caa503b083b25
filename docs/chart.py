"""Draws the README's chart from the step table in performance.md."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent
COLOURS = "#d9480f", "#adb5bd", "#1971c2", "#2f9e44"

text = (DOCS / "performance.md").read_text(encoding="utf-8")
table = text[text.index("| Model, 4 x 2048 tokens") :].partition("\n\n")[0]
header, _, *rows = ([cell.strip(" `") for cell in line.strip("|").split("|")] for line in table.splitlines())

plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tigon"})  # text stays text, and a rerun changes nothing
figure, panels = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
for part, (axes, title) in enumerate(zip(panels, ("Step time, ms", "Peak memory, GB"), strict=True)):
    for rival, (name, colour) in enumerate(zip(header[2:], COLOURS, strict=True)):
        values = [float(row[2 + rival].split("/")[part]) for row in rows]
        bars = axes.barh(
            [model + (rival - 1.5) / 5 for model in range(len(rows))], values, 0.2, color=colour, label=name
        )
        axes.bar_label(bars, fmt="%.1f" if part else "%.0f", padding=3, fontsize=9)
    axes.set(title=title, xticks=[])
    axes.margins(x=0.1)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
panels[0].set_yticks(range(len(rows)), [row[0] for row in rows])
panels[0].invert_yaxis()
panels[0].legend(frameon=False, loc="upper right")
figure.savefig(DOCS / "steps.svg", metadata={"Date": None, "Creator": None})
