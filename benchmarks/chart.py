"""The README's chart, from the results of a run."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from harness import Result

# By feature, workload and peer.
HEADLINES = {
    ("AdamW", "mlp", "torch clip + fused + zero"): "AdamW, small network\n11 k parameters",
    ("AdamW", "lora", "torch clip + fused + zero"): "AdamW, LoRA adapters\n4.9 M parameters",
    ("AdamW", "resnet50", "torch clip + fused + zero"): "AdamW, ResNet-50\n26 M parameters",
    ("AdamW", "gpt2", "torch clip + fused + zero"): "AdamW, GPT-2\n124 M parameters",
    ("losses.cross_entropy, out=", "2048x50257", "torch"): "Cross-entropy\n2048 by 50257",
}


def draw(results: Sequence[Result], machine: str, path: Path) -> None:
    found = {(each.feature, each.workload, each.peer): each for each in results}
    rows = {label: found[key] for key, label in HEADLINES.items() if key in found}
    figure = Figure(figsize=(8, 1.4 + 0.62 * len(rows)), layout="constrained")
    axes = figure.subplots()
    places = range(len(rows))
    theirs = axes.barh(
        [place - 0.2 for place in places],
        1,
        0.38,
        color="#b8bcc2",
        label="torch: clip, fused step and zero; or loss and backward",
    )
    ours = axes.barh(
        [place + 0.2 for place in places],
        [1 / row.ratio for row in rows.values()],
        0.38,
        color="#1f6fb2",
        label="pyrift, checks on",
    )
    axes.bar_label(theirs, [f"{row.theirs * 1e3:.3g} ms" for row in rows.values()], padding=4)
    labels = [f"{row.ours * 1e3:.3g} ms, {row.ratio:.1f}x faster" for row in rows.values()]
    axes.bar_label(ours, labels, padding=4)
    axes.set_yticks(places, rows)
    axes.invert_yaxis()
    axes.set(xlim=(0, 1.15), xlabel="Time relative to torch's (shorter is better)")
    axes.set_title(f"float32 on {machine}", fontsize="medium")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
