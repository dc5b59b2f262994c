"""What a review of a model in use adds to a certificate: totals, checks, segments and shifts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from dagnorm._common.document import Block, Document, Folded, Table, format_count
from dagnorm._common.wording import quote_list, quote_text
from dagnorm.bounds.rounding import text_above, text_below, text_near
from dagnorm.certificates.display import as_confidence, as_number, as_percent, describe
from dagnorm.certificates.records import (
    TOTAL_CLAIM,
    Findings,
    Shift,
    Total,
    level_text,
    worst_total,
)

_MOST_ROWS_SHOWN = 20  # of a table. The others are folded away.
_MOST_NAMED = 3  # segments or columns in the headline
_LONGEST_NAME = 40  # characters of a segment's name in a table
_TOTAL_STATUS = {"broken": "off, beyond chance", "within chance": "off, within chance"}


def describe_review(cert: Findings, *, details: bool = False) -> Document:
    """Return what a certificate says, led by whatever it found out about a model in use."""
    document = describe(cert)
    findings = [*_total_verdict(cert), *_segment_verdict(cert), *_saved_claims_verdict(cert)]
    if status := _status(cert):
        findings.insert(0, status)
    blocks = [*_total_tables(cert), *_segment_tables(cert), _check_table(cert)]
    if cert.shifts is not None:
        findings.append(_shift_verdict(cert.shifts))
        blocks.append(_shift_table(cert.shifts))
    certified = document.verdict
    if cert.checks and cert.guaranteed and not cert.quantile_says_nothing:
        certified = f"These rows give a new certificate. {certified}"
    verdict = "\n".join([*findings, certified])
    document = replace(document, verdict=verdict, blocks=[*blocks, *document.blocks])
    return document.unfolded() if details else document


def describe_shifts(shifts: Sequence[Shift], rows: int, reason: str) -> Document:
    """Return the review of rows that have no labels, for the ``reason`` given."""
    verdict = f"{_shift_verdict(shifts)}\n{reason}, so no error was measured and nothing certified."
    title = f"Shifts in {format_count(rows, 'row')} without labels"
    return Document(title, verdict, [_shift_table(shifts)])


def ratio_text(total: Total) -> str:
    """Write actual over predicted with its margin, as in ``1.04 (0.91 to 1.18)``."""
    if total.ratio is None:
        return "-"
    ratio = _hundredths(total.ratio, text_near)
    if total.ratio_margin is None:
        return ratio
    low, high = total.ratio_margin
    if high == math.inf:
        return f"{ratio} (at least {_hundredths(low, text_below)})"
    return f"{ratio} ({_hundredths(low, text_below)} to {_hundredths(high, text_above)})"


def _hundredths(ratio: float, text: Callable[[float, int], str]) -> str:
    """Write 0.94 or 1.20, rounded as ``text`` rounds. Other sizes get three digits."""
    if 0.1 <= abs(ratio) < 10:
        return f"{float(text(ratio, 2 if abs(ratio) < 1 else 3)):.2f}"
    return as_number(round(ratio, 9), text, 2 if abs(ratio) < 1 else 3)


def _status(cert: Findings) -> str:
    """Say in a few words whether the model passed, and if not, what failed."""
    broken = [check.claim for check in cert.checks if check.outcome == "broken"]
    if TOTAL_CLAIM in broken:
        return "FAILED: the total is off."
    if any(claim.startswith(TOTAL_CLAIM) for claim in broken):
        return "FAILED: a segment's total is off."
    if broken:
        return "FAILED: a saved claim broke."
    if cert.checks:
        return "No check failed, but the rows are few." if cert.has_too_few_rows else "Passed."
    return "Not checked." if cert.totals and not cert.guaranteed else ""


def _total_verdict(cert: Findings) -> Iterator[str]:
    if (total := worst_total(cert.totals)) is None:
        return
    actual, predicted = as_number(total.actual), as_number(total.predicted)
    if total.label is None:
        figures = f"the labels add up to {actual}, and the predictions to {predicted}"
    else:
        rows = format_count(int(total.actual), "row")
        figures = f"{rows} labelled {quote_text(total.label)}, where the model expects {predicted}"
    if total.ratio is None:
        margin = ""
        if total.margin is not None:
            low, high = (as_number(end) for end in total.margin)
            margin = f" The actual total's margin of error is {low} to {high}."
        yield f"In all, {figures}.{margin}"
        return
    subject = "Actual over predicted"
    if len(cert.totals) > 1:
        subject = "For the class that is furthest off, actual over predicted"
    remark = ""
    if total.outcome == "broken":
        remark = " That is off by more than a quarter, beyond chance."
    elif total.outcome == "within chance":
        remark = " That is off by more than a quarter, but chance may explain the excess."
    yield f"{subject} is {ratio_text(total)}: {figures}.{remark}"


def _segment_verdict(cert: Findings) -> Iterator[str]:
    if not cert.segments:
        return
    parts = {level_text(level): part for level, part in cert.segments.items()}
    subject = format_count(len(parts), "segment")
    if cert.segmented_by is not None:
        subject += f" by {quote_text(cert.segmented_by)}"
    sentences = []
    totals = {name: worst_total(part.totals) for name, part in parts.items()}
    broken = [name for name, total in totals.items() if total and total.outcome == "broken"]
    first, worst = next(iter(parts.items()))
    if broken:
        sentences.append(
            f"Of {subject}, the total is off by more than a quarter, beyond chance, in "
            f"{quote_list(broken, _MOST_NAMED)}."
        )
    elif worst.has_too_few_rows:  # so all have, as these come last
        sentences.append(f"The rows fall into {subject}.")
    elif any(total and total.outcome for total in totals.values()):
        sentences.append(f"Of {subject}, none is shown to be off by more than a quarter.")
    else:
        sentences.append(f"Of {subject}, {quote_text(first)} does worst.")
    if small := [name for name, part in parts.items() if part.has_too_few_rows]:
        sentences.append(f"There are too few rows to certify {quote_list(small, _MOST_NAMED)}.")
    yield " ".join(sentences)


def _saved_claims_verdict(cert: Findings) -> Iterator[str]:
    """Say whether the model's own guarantee held, unless a total has failed although it did."""
    saved = [check for check in cert.checks if not check.claim.startswith(TOTAL_CLAIM)]
    broken = [check for check in saved if check.outcome == "broken"]
    # A model of ordered rows has a coverage, but no guarantee.
    subject = "The saved guarantee" if cert.guaranteed else "The saved coverage"
    if broken:
        yield (
            f"{subject} did not hold on these rows. The claim was that {broken[0].claim}, and the "
            f"figure here is {broken[0].measured}, which chance does not explain. These rows "
            "differ from the earlier ones, so fit it again on recent rows."
        )
    elif cert.failed:
        yield "Check that the labels are complete and mean what they did, then fit on recent rows."
    elif saved:
        all_held = all(check.outcome == "held" for check in saved)
        yield f"{subject} held on these rows{'' if all_held else ', to within chance'}."


def _shift_verdict(shifts: Sequence[Shift]) -> str:
    if not shifts:
        return "No column that matters to the predictions is shown to have shifted since training."
    names = quote_list([shift.column for shift in shifts], _MOST_NAMED)
    if len(shifts) == 1:
        return f"The values of {names} have shifted since training: {shifts[0].change}."
    return f"Values have shifted since training in {names}, in order of effect on the predictions."


def _check_table(cert: Findings) -> Table:
    rows = [(check.claim, check.measured, check.outcome) for check in cert.checks]
    caption = (
        f"A range in brackets is a margin of error, at {as_confidence(cert.delta)} confidence. "
        f"Claims that are all true fail with probability at most {as_percent(cert.delta)}."
    )
    if not cert.guaranteed:
        caption += " Both suppose independent errors, which rows in an order may not have."
    return Table("Checks", rows, ("claim", "on these rows", ""), caption=caption)


def _total_tables(cert: Findings) -> list[Block]:
    """List the totals if there are several, as one is all in the headline."""
    if len(cert.totals) < 2:
        return []
    totals = sorted(cert.totals, key=lambda total: total.badness, reverse=True)
    rows = [
        (total.label, *_total_cells(total), _TOTAL_STATUS.get(total.outcome or "", ""))
        for total in totals
    ]
    header = "class", "actual", "predicted", "actual / predicted", ""
    return _with_rest_folded(Table("Rows of each class, the furthest off first", rows, header))


def _total_cells(total: Total | None) -> tuple[str, str, str]:
    if total is None:
        return "-", "-", "-"
    actual = as_number(total.actual)
    if total.ratio is None and total.margin is not None:
        actual += f" ({as_number(total.margin[0])} to {as_number(total.margin[1])})"
    return actual, as_number(total.predicted), ratio_text(total)


def _segment_tables(cert: Findings) -> list[Block]:
    """Return the segments' totals, if they have any, and then their certified figures."""
    if not cert.segments:
        return []
    name = cert.segmented_by or "segment"
    totals, figures = [], []
    for level, part in cert.segments.items():
        text = level_text(level)
        lead = text if len(text) <= _LONGEST_NAME else f"{text[:_LONGEST_NAME]}...", f"{part.n:,}"
        total = worst_total(part.totals)
        status = _TOTAL_STATUS.get(total.outcome or "", "") if total else ""
        if total is not None and len(cert.totals) > 1:
            status = f"{quote_text(total.label)} {status}".strip()
        reason = _why_uncertified(part, cert)
        if reason and (total is None or total.outcome != "broken"):
            status = reason
        totals.append((*lead, *_total_cells(total), status))
        figures.append((*lead, *_figures(part, cert).values(), reason))

    blocks = []
    if cert.totals:
        header = name, "rows", "actual", "predicted", "actual / predicted", ""
        caption = "Totals that are far off come first, and then the segments with larger errors."
        if len(cert.totals) > 1:
            caption += " Each row shows the class that is furthest off."
        table = Table("Totals by segment, the worst first", totals, header, caption=caption)
        blocks += _with_rest_folded(table)
    caption = "These figures are measured, and not certified."
    if cert.guaranteed:
        caption = (
            f"Measured figures, with certified bounds in brackets. With "
            f"{as_confidence(cert.delta)} confidence all of these bounds hold together, if the "
            "segments were chosen without looking at the errors."
        )
    titles = name, "rows", *_figures(cert, cert), ""
    order = "in the same order" if cert.totals else "the worst first"
    table = Table(f"Errors by segment, {order}", figures, titles, caption=caption)
    return blocks + _with_rest_folded(table)


def _figures(part: Findings, whole: Findings) -> dict[str, str]:
    """Return a segment's cells by their titles, which depend on the ``whole`` alone."""

    def cell(measured: str, sign: str, bound: str | None) -> str:
        is_shown = bound is not None and not part.has_too_few_rows
        return f"{measured} ({sign} {bound})" if is_shown else measured

    if part.measured is not None:
        cells = {}
        if whole.sample == "holdout" and not whole.quantile_says_nothing:
            within = part.error_quantile
            bound = None if within is None else as_number(within, text_above)
            cells["9 in 10 within"] = cell(as_number(part.measured.error_quantile), "≤", bound)
        if whole.y_range is None:
            return cells | {"mean absolute error": as_number(part.measured.mae)}
        bound = as_number(part.rmse, text_above) if part.best else None
        return cells | {"clipped RMSE": cell(as_number(part.empirical_rmse), "≤", bound)}

    bound = as_percent(part.risk, text_above) if part.best else None
    cells = {"wrong": cell(as_percent(part.empirical_risk), "≤", bound)}
    if whole.rare_class is None:
        return cells
    rare, recall, auc = part.rare_class, "-", "-"
    if rare is not None and rare.rows:
        bound = as_percent(part.recall, text_below, 2) if part.recall else None
        recall = cell(as_percent(rare.found / rare.rows, digits=2), "≥", bound)
    cells[f"recall of {quote_text(whole.rare_class.name)}"] = recall
    if rare is not None and rare.auc is not None:
        bound = as_number(part.auc, text_below, 2) if (part.auc or 0) > 0.5 else None
        auc = cell(as_number(rare.auc, digits=2), "≥", bound)
    return cells if whole.rare_class.auc is None else cells | {"AUC": auc}


def _why_uncertified(part: Findings, whole: Findings) -> str:
    if part.has_too_few_rows:
        return "too few rows"
    return "has copied rows" if part.doubt and not whole.doubt else ""


def _shift_table(shifts: Sequence[Shift]) -> Table:
    rows = []
    for shift in shifts:
        mean = "-"
        if shift.mean_effect is not None:
            mean = ("+" if shift.mean_effect > 0 else "") + as_number(shift.mean_effect, digits=2)
        rows.append((shift.column, shift.change, as_number(shift.effect, digits=2), mean))
    return Table(
        "Columns that have shifted since training",
        rows,
        ("column", "what changed", "effect on a row", "on the mean"),
        caption=(
            "An effect is about how far the shift moves the prediction, or the probability of the "
            "rarer class. A shift alone is no failure: the model may still be right."
        ),
    )


def _with_rest_folded(table: Table) -> list[Block]:
    shown, rest = table.rows[:_MOST_ROWS_SHOWN], table.rows[_MOST_ROWS_SHOWN:]
    if not rest:
        return [table]
    caption = f"{table.caption} The details list {len(rest):,} more.".strip()
    others = replace(table, title=f"{table.title}: the other {len(rest):,}", rows=rest, caption="")
    return [replace(table, rows=shown, caption=caption), Folded(others.title, [others])]
