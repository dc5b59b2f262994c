"""A certificate as text and as HTML. Upper bounds print rounded up, and lower bounds down."""

from __future__ import annotations

import textwrap
from html import escape
from typing import TYPE_CHECKING

from dagnorm.bounds.formula import spelled
from dagnorm.bounds.rounding import text_above, text_below
from dagnorm.magnitude import Magnitude

if TYPE_CHECKING:
    from dagnorm.certificates.certificate import Bound, Certificate

_WIDTH = 100
_HEADER = ("bound", "risk at most", "delta", "status")
Row = tuple[str, ...]


def _title(cert: Certificate) -> str:
    rows = "hold-out" if cert.sample == "holdout" else "training"
    rows += " row" if cert.n == 1 else " rows"
    return f"Certificate for {cert.task} on {cert.n:,} {rows}, at delta = {cert.delta:g}"


def _verdict(cert: Certificate) -> str:
    if cert.informative:
        return "Informative: the model is better than the best constant predictor."
    if cert.best is not None:
        return "Not informative: it does not show that the model beats a constant predictor."
    if any(bound.status == "certified" for bound in cert.bounds.values()):
        return "Vacuous: no bound is below the largest possible loss."
    return "Nothing is certified: the bounds below are only indicative."


def _results(cert: Certificate) -> list[Row]:
    def upper(bound: float, measured: float) -> str:
        return f"at most {text_above(bound)} (measured: {text_above(measured)})"

    name = "risk (half the unit-scale MSE)" if cert.task == "regression" else "error rate"
    rows: list[Row] = [(name, upper(cert.risk, cert.empirical_risk))]
    if cert.rmse is not None and cert.empirical_rmse is not None:
        rows.append(("RMSE in the label's units", upper(cert.rmse, cert.empirical_rmse)))
        rows.append(
            ("R²", "not certified" if cert.r2 is None else f"at least {text_below(cert.r2)}")
        )
    floor = f"at least {text_below(cert.baseline)} (delta: {cert.baseline_delta:.4g})"
    rows.append(("risk of the best constant", floor))
    if cert.clipped_inputs or cert.clipped_labels:
        counts = f"{cert.clipped_inputs:,} in their inputs, {cert.clipped_labels:,} in their label"
        rows.append(("rows clipped", counts))
    return rows


def _bound_row(bound: Bound, best: str | None) -> Row:
    if bound.status == "inapplicable":
        return bound.name, "-", "-", "does not apply"
    marks = {
        "indicative": bound.status == "indicative",
        "vacuous": bound.vacuous,
        "best": bound.name == best,
    }
    status = ", ".join(mark for mark, applies in marks.items() if applies) or "holds"
    return bound.name, text_above(bound.value), f"{bound.delta:.4g}", status


def _workings(bound: Bound) -> str:
    given = ", ".join(f"{name} {_quantity(value)}" for name, value in bound.given.items())
    return "; ".join(part for part in (spelled(bound.terms), given) if part)


def _quantity(value: float | Magnitude) -> str:
    if isinstance(value, Magnitude):
        return value.rounded_up(4)
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def _notes(cert: Certificate) -> list[str]:
    """Return each note once, after the names of the bounds that share it."""
    names: dict[str, list[str]] = {}
    for bound in cert.bounds.values():
        names.setdefault(bound.note, []).append(bound.name)
    return [f"{', '.join(shared)}: {note}" for note, shared in names.items() if note]


def _aligned(rows: list[Row]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [f"  {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in rows]


def _wrapped(text: str, lead: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=lead, subsequent_indent=" " * len(lead))


def as_text(cert: Certificate) -> str:
    lines = [_title(cert), _verdict(cert), "", *_aligned(_results(cert)), ""]
    bounds = cert.bounds.values()
    header, *rows = _aligned([_HEADER, *(_bound_row(bound, cert.best) for bound in bounds)])
    lines.append(header)
    for row, bound in zip(rows, bounds, strict=True):
        lines += [row, _wrapped(_workings(bound), " " * 6)] if bound.terms else [row]
    for heading, items in (("Notes", _notes(cert)), ("Conditions", cert.conditions)):
        if items:
            lines += ["", heading, *(_wrapped(item, "  - ") for item in items)]
    return "\n".join(lines)


def _html_row(row: Row, tag: str = "td") -> str:
    cells = "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in row)
    return f"<tr>{cells}</tr>"


def as_html(cert: Certificate) -> str:
    bounds = ((*_bound_row(bound, cert.best), _workings(bound)) for bound in cert.bounds.values())
    parts = [
        f"<p><strong>{escape(_title(cert))}</strong><br>{escape(_verdict(cert))}</p>",
        f"<table>{''.join(map(_html_row, _results(cert)))}</table>",
        f"<table>{_html_row((*_HEADER, 'terms'), 'th')}{''.join(map(_html_row, bounds))}</table>",
    ]
    for heading, items in (("Notes", _notes(cert)), ("Conditions", cert.conditions)):
        if items:
            entries = "".join(f"<li>{escape(item)}</li>" for item in items)
            parts.append(f"<p><strong>{heading}</strong></p><ul>{entries}</ul>")
    return f'<div class="dagnorm-certificate">{"".join(parts)}</div>'
