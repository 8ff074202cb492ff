"""Turns the results into a short summary."""

from collections import Counter

from .peaks import peak_flops

MOST_CHARACTERS = 9_500
_COLUMNS = ("ms", "kernel ms", "GiB", "first step s", "loss")
_OURS = ("linear_", "attention_", "fixed_", "layer_norm_", "cast_operands_")


def slowest_ehat_kernels(rows):
    totals = Counter()
    for row in rows:
        kernels = row.get("sides", {}).get("replay", {}).get("kernels", {})
        totals.update({name: ms for name, ms in kernels.items() if name.startswith(_OURS)})
    return [name for name, _ in totals.most_common(3)]


def _table(header, lines):
    return [f"| {' | '.join(map(str, line))} |" for line in (header, ["---"] * len(header), *lines)]


def _steps(rows):
    """Each with all its sides, which may have been cases of their own."""
    steps = {}
    for row in (row for row in rows if "sides" in row):
        step = steps.setdefault(
            row.get("step", row["case"]), {"sides": {}, "flops": row.get("flops")}
        )
        step["sides"] |= row["sides"]
    return steps


def _step_lines(rows, peak):
    for name, step in _steps(rows).items():
        plain = step["sides"].get("plain", {}).get("ms")
        for place, (side, measured) in enumerate(step["sides"].items()):
            ms = measured.get("ms")
            gain = f"{plain / ms:.2f}×" if plain and ms else measured.get("failed", "")
            rate = 1e3 * step["flops"] / ms if ms and step["flops"] else None
            rates = [
                f"{rate / 1e12:.0f}" if rate else "",
                f"{rate / peak:.0%}" if rate and peak else "",
            ]
            cells = [f"{measured[column]:.4g}" if column in measured else "" for column in _COLUMNS]
            yield ["" if place else name, side, gain, *rates, *cells]


def _kernel_lines(rows):
    for name, step in [*_steps(rows).items()][:2]:
        for side in ("plain", "replay", "library"):
            if kernels := [*step["sides"].get(side, {}).get("kernels", {}).items()][:4]:
                top = ", ".join(f"{kernel[:32]} {ms:.2f}" for kernel, ms in kernels)
                yield f"- {name}, {side}: {top}"


def summary(machine, rows):
    """What went wrong comes first, since the end may be cut."""
    rows = [row for row in rows if "part" in row]
    card = machine["card"] or "no GPU (a rehearsal on the CPU, which measures nothing)"
    lines = [
        f"# GPU report: {card}",
        "",
        ", ".join(f"{k} {v}" for k, v in machine.items() if v),
        "",
    ]
    counts = []
    for part in dict.fromkeys(row["part"] for row in rows):
        of_part = [row for row in rows if row["part"] == part]
        failed, skipped = (sum(key in row for row in of_part) for key in ("error", "skipped"))
        counts.append([part, len(of_part) - failed - skipped, failed, skipped])
    lines += [*_table(["Part", "Passed", "Failed", "Not run"], counts), ""]
    failures = [row for row in rows if "error" in row]
    lines += [f"- FAILED {r['part']}, {r['case']}: {r['error'][:160]}" for r in failures[:10]]
    for row in rows:
        note = (
            row["log"].strip().rpartition("\n")[2]
            if row["part"] == "tests" and "log" in row
            else ""
        )
        if note := row.get("note", note):
            lines.append(f"- {row['case']}: {note[:160]}")

    header = ["Step", "Side", "Gain", "TFLOP/s", "MFU", *_COLUMNS]
    lines += ["", *_table(header, _step_lines(rows, peak_flops(machine["card"])))]
    for row in rows:
        if row["part"] == "tune" and "log" in row:
            lines += ["", "```", *map(str.rstrip, row["log"].strip().splitlines()), "```"]
    if kernels := [*_kernel_lines(rows)]:
        lines += ["", "The slowest kernels, in ms a step:", *kernels]
    return "\n".join(lines)[:MOST_CHARACTERS] + "\n"


def logs(rows):
    with_logs = [row for row in rows if row.get("log", "").strip()]
    return "".join(f"\n## {r['part']}: {r['case']}\n\n````\n{r['log']}\n````\n" for r in with_logs)
