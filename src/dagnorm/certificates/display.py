"""A certificate in plain words. Upper bounds print rounded up, and lower bounds down."""

import math
from collections.abc import Callable, Iterator
from decimal import Decimal

from dagnorm._common.document import Block, Document, Folded, Items, Table, format_count
from dagnorm._common.magnitude import Magnitude
from dagnorm._common.wording import argument, format_number, quote_text
from dagnorm.bounds.formula import format_terms
from dagnorm.bounds.rounding import text_above, text_below, text_near
from dagnorm.certificates.projection import rows_to_beat_a_constant
from dagnorm.certificates.records import Bound, Findings, RareClass

_RISK = {"regression": "risk (half the unit-scale MSE)", "classification": "error rate"}
_MATERIAL_RATIO, _MATERIAL_R2 = 0.02, 0.01  # what clipping must change for both to be shown
_RARE = 0.2  # Below this share of the rows, a class's own figures lead.
_FEW_FOUND = 0.1  # A lower recall is left out of the headline.
_LEAST_USEFUL_AUC = 0.55  # A measured AUC above this is taken as better than chance.
_LEAST_USEFUL_LIFT = 1.1  # Likewise for the precision, as a multiple of the class's share.
Row = tuple[str, ...]


def describe(cert: Findings, *, details: bool = False) -> Document:
    """Return what a certificate says. A command may put its verdict and blocks among its own."""
    rows = format_count(cert.n, "hold-out row" if cert.sample == "holdout" else "training row")
    figures = _regression_tables(cert) if cert.task == "regression" else _class_tables(cert)
    blocks: list[Block] = [table if cert.guaranteed else _measured_only(table) for table in figures]
    blocks += [
        Items("Notes", list(_notes(cert))),
        Items("Conditions", cert.conditions),
        Folded("Each bound and its terms", bound_blocks(cert)),
    ]
    headline = verdict(cert)
    if cert.loss_scores:
        scores = "; ".join(f"{title} {score}" for title, score in cert.loss_scores.items())
        headline += f"\nMeasured here: {scores}."
    document = Document(f"Certificate for {cert.task} on {rows}", headline, blocks)
    return document.unfolded() if details else document


def verdict(cert: Findings) -> str:
    """Say what was proved, in the label's units."""
    if not cert.guaranteed:
        reasons = (bound.note for bound in cert.bounds.values() if bound.status == "indicative")
        return f"Nothing is certified. {cert.doubt or min(reasons, key=len, default='')}".strip()
    confidence = f"With {as_confidence(cert.delta)} confidence"
    if cert.scope:
        confidence += f", for rows {cert.scope}"
    sentences = _regression_verdict if cert.task == "regression" else _class_verdict
    return " ".join(sentences(cert, confidence))


def _regression_verdict(cert: Findings, confidence: str) -> Iterator[str]:
    measured = cert.measured
    says_quantile = cert.error_quantile is not None and not cert.quantile_says_nothing
    if cert.error_quantile is not None and cert.quantile_says_nothing:
        yield "The labels are small counts or mostly equal, so the error in one row says little."
    elif cert.error_quantile is not None and measured is not None:
        within = as_number(cert.error_quantile, text_above)
        yield f"{confidence}, 9 in 10 predictions are within {within} of the truth."
        if (constant := measured.constant_error_quantile) is not None:
            yield f"For the best constant the measured figure is {as_number(constant)}."
    elif cert.rows_for_quantile is not None and cert.n < cert.rows_for_quantile:
        yield (
            f"A bound on 9 in 10 errors needs {cert.rows_for_quantile:,} hold-out rows, and there "
            f"{'is' if cert.n == 1 else 'are'} {cert.n:,}."
        )
    elif cert.rows_for_quantile is not None:
        yield "Too many predictions are infinite for a bound on 9 in 10 errors."
    if cert.y_range is None:
        return
    if not cert.informative or cert.r2 is None:
        yield _shortfall(cert, "R² is not yet certified to be above 0")
        return
    lead = "" if says_quantile else f"{confidence}, "
    floor = as_number(cert.r2, text_below)
    yield f"{lead}R² is at least {floor} with labels and predictions clipped to {_range(cert)}."
    if measured is not None and _clipping_moves_r2(cert):
        yield (
            f"The clipping matters: these rows give {as_number(cert.empirical_r2)} with it, and "
            f"{as_number(measured.r2)} without."
        )


def _class_verdict(cert: Findings, confidence: str) -> Iterator[str]:
    """The error rate comes first, unless a class is rare or the rate does not beat a constant."""
    rare, error, auc = cert.rare_class, [], []
    is_rare = rare is not None and rare.rows < _RARE * cert.n
    if cert.best:
        error.append(f"at most {as_percent(cert.risk, text_above)} of predictions are wrong")
    if auc_is_certified := cert.auc is not None and cert.auc > 0.5:
        least = as_number(cert.auc, text_below, 2)
        auc.append(f"its AUC is at least {least}, where chance gives 0.5")
    finds = list(_recall_claim(cert, rare)) if rare and is_rare else []
    claims = [*finds, *auc, *error] if is_rare or not cert.informative else [*error, *auc]
    for position, claim in enumerate(claims):
        yield f"{claim[0].upper()}{claim[1:]}." if position else f"{confidence}, {claim}."
    if cert.informative:
        floor = as_percent(cert.baseline, text_below)
        yield f"Always naming one class is wrong at least {floor} of the time."
    elif rare is not None and (auc_is_certified or finds or _beats_chance(cert, rare)):
        yield from _two_class_shortfall(cert, rare, is_rare and not finds, auc_is_certified)
    else:
        yield _shortfall(cert, "The model is not yet certified to beat always naming one class")


def _recall_claim(cert: Findings, rare: RareClass) -> Iterator[str]:
    """Claim a recall only with a precision above the class's share, which flagging all rows has."""
    least_recall, least_precision = cert.recall or 0, cert.precision or 0
    if least_recall >= _FEW_FOUND and least_precision > rare.rows / cert.n:
        recall = as_percent(least_recall, text_below, 2)
        precision = as_percent(least_precision, text_below, 2)
        yield (
            f"it finds at least {recall} of the rows labelled {quote_text(rare.name)}, and at "
            f"least {precision} of the rows that it flags have that label"
        )


def _beats_chance(cert: Findings, rare: RareClass) -> bool:
    """Whether, on these rows, the model tells the two classes apart at all."""
    if rare.auc is not None:
        return rare.auc > _LEAST_USEFUL_AUC
    return rare.found * cert.n > _LEAST_USEFUL_LIFT * rare.rows * rare.flagged


def _two_class_shortfall(
    cert: Findings, rare: RareClass, finds_few: bool, auc_is_certified: bool
) -> Iterator[str]:
    """Describe a model that tells the classes apart, but at its threshold errs like a constant."""
    rows = f"{format_count(rare.rows, 'row')} labelled {quote_text(rare.name)}"
    commonest = as_percent(min(rare.rows, cert.n - rare.rows) / cert.n)
    yield f"Always naming one class is wrong on {commonest} of these rows."
    if rare.auc is not None and not auc_is_certified:
        yield f"The measured AUC is {as_number(rare.auc, digits=2)}, on too few rows to certify it."
    if finds_few:
        lower = " A lower threshold would find more." if rare.found < rare.rows / 2 else ""
        yield f"It finds {rare.found:,} of the {rows}.{lower}"


def _shortfall(cert: Findings, lead: str) -> str:
    """Say that the model is not shown to beat a constant, and what that would take."""
    vacuous = "" if cert.best else "Vacuous: no bound is below the largest possible loss. "
    if (rows := rows_to_beat_a_constant(cert)) is not None:
        return f"{vacuous}{lead}: that would take about {rows:,} rows like these."
    if cert.means is None or not cert.baseline_delta:
        return f"{vacuous}{lead}."
    constant = 1 - cert.means.top_frequency if cert.means.classes else cert.means.label_variance / 2
    if cert.empirical_risk < constant * (1 - 1e-9):
        return f"{vacuous}{lead}."
    if cert.task == "classification" and (cert.rare_class is None or cert.rare_class.auc is None):
        # How it ranks the rows was not measured, and may well be of use.
        return f"{vacuous}On these rows, always naming one class is wrong no more often."
    return f"{vacuous}On these rows the model does no better than a constant."


def _regression_tables(cert: Findings) -> Iterator[Table]:
    measured, header = cert.measured, ("", "certified", "measured")
    if (
        measured is not None
        and measured.error_quantile is not None
        and not cert.quantile_says_nothing
    ):
        bound = "-" if cert.error_quantile is None else as_number(cert.error_quantile, text_above)
        rows: list[Row] = [
            ("the model", bound, as_number(measured.error_quantile)),
            ("the best constant", "-", as_number(measured.constant_error_quantile)),
        ]
        yield Table("9 in 10 predictions are within", rows, header)
    raw = ("-",) * 3
    if measured is not None:
        raw = as_number(measured.mae), as_number(measured.rmse), as_number(measured.r2)
    names = "mean absolute error", "RMSE", "R²"
    if cert.y_range is None:
        rows = [(name, "-", value) for name, value in zip(names, raw, strict=True)]
        yield Table("Mean errors", rows, header)
        return
    r2 = f"at least {as_number(cert.r2, text_below)}" if cert.informative else "-"
    columns = [
        names,
        (_at_most(cert.mae), _at_most(cert.rmse if cert.best else None), r2),
        (
            as_number(cert.empirical_mae),
            as_number(cert.empirical_rmse),
            as_number(cert.empirical_r2),
        ),
    ]
    if _clipping_matters(cert):
        columns.append(raw)
    rows = [row for row in zip(*columns, strict=True) if {*row[1:]} != {"-"}]
    title = f"With labels and predictions clipped to {_range(cert)}"
    yield Table(title, rows, (*header, "measured without clipping")[: len(columns)])


def _class_tables(cert: Findings) -> Iterator[Table]:
    header = "", "certified", "measured"
    if (rare := cert.rare_class) is not None:
        figures = [
            ("recall (share of them found)", cert.recall, rare.found, rare.rows),
            ("precision (share of flags that are right)", cert.precision, rare.found, rare.flagged),
        ]
        rows: list[Row] = [
            (name, f"at least {as_percent(bound or 0, text_below)}", as_percent(part / whole))
            for name, bound, part, whole in figures
            if whole
        ]
        if rare.auc is not None:
            auc = f"at least {as_number(cert.auc, text_below)}", as_number(rare.auc)
            rows.append(("AUC (1 is perfect, 0.5 is chance)", *auc))
        yield Table(
            f"The class {quote_text(rare.name)}, in {format_count(rare.rows, 'row')}", rows, header
        )
    bound = "-" if cert.best is None else f"at most {as_percent(cert.risk, text_above)}"
    constant = "-" if cert.means is None else as_percent(1 - cert.means.top_frequency)
    rows = [
        ("the model", bound, as_percent(cert.empirical_risk)),
        ("always one class", f"at least {as_percent(cert.baseline, text_below)}", constant),
    ]
    yield Table("Wrong predictions", rows, header)


def _measured_only(table: Table) -> Table:
    """Drop the table's second column, which holds the certified figures."""
    header, *rows = ([str(row[0]), *map(str, row[2:])] for row in (table.header, *table.rows))
    return Table(table.title, rows, header)


def _clipping_matters(cert: Findings) -> bool:
    raw = cert.measured
    if raw is None or cert.empirical_mae is None or cert.empirical_rmse is None:
        return False
    noise = 1e-9 * (cert.y_range[1] - cert.y_range[0]) if cert.y_range else 0
    pairs = (raw.mae, cert.empirical_mae), (raw.rmse, cert.empirical_rmse)
    close = all(math.isclose(a, b, rel_tol=_MATERIAL_RATIO, abs_tol=noise) for a, b in pairs)
    return not close or _clipping_moves_r2(cert)


def _clipping_moves_r2(cert: Findings) -> bool:
    raw, clipped = cert.measured.r2 if cert.measured else None, cert.empirical_r2
    return raw is not None and clipped is not None and abs(raw - clipped) > _MATERIAL_R2


def _notes(cert: Findings) -> Iterator[str]:
    if cert.task == "regression" and cert.y_range is None:
        yield (
            "The mean errors are not certified, as that needs a range for the labels. Pass "
            f"{argument('y_range')}, chosen without looking at these rows."
        )
    if _clipping_matters(cert):
        outside = (
            format_count(cert.clipped_labels, "label") if cert.clipped_labels else "predictions"
        )
        yield (
            f"Clipping changes the measured figures, because of {outside} outside {_range(cert)}. "
            "One large enough error can raise a mean without limit, so only the clipped means can "
            "be certified. Declare a wider range to cover such rows."
        )
    for rows, what in (cert.clipped_inputs, "an input"), (cert.clipped_labels, "the label"):
        if rows:
            count = format_count(rows, "row")
            yield f"In {count}, {what} lies outside its range and was clipped to it."


def bound_blocks(cert: Findings, *, terms: bool = True) -> list[Table | Items]:
    """Return each bound on the risk and its share of δ, for those who want the workings."""
    bounds = cert.bounds.values()
    table = Table(
        f"Bounds on the {_RISK[cert.task]}, at delta = {text_above(cert.delta)}",
        [_bound_row(bound, cert) for bound in bounds],
        ("bound", "at most", "delta", "status"),
        details=[_workings(bound) for bound in bounds] if terms else (),
    )
    others = (
        ("the error quantile", cert.quantile_delta),
        ("the mean absolute error", cert.mae_delta),
        ("each of AUC, recall and precision", cert.rare_class.delta if cert.rare_class else 0),
        (f"the best constant's risk, {text_below(cert.baseline)} or more", cert.baseline_delta),
    )
    shares = [(name, text_above(delta)) for name, delta in others if delta and cert.guaranteed]
    notes = Items("Notes on the bounds", _bound_notes(cert))
    return [table, Table("Other shares of delta", shares), notes] if terms else [table]


def bound_label(name: str) -> str:
    """Return a bound's key in `Certificate.bounds`, with its theorem if it is the paper's."""
    return name + {"a_posteriori": " (Theorem 2)", "a_priori": " (Theorem 3)"}.get(name, "")


def _bound_row(bound: Bound, cert: Findings) -> Row:
    if bound.status == "inapplicable":
        return bound_label(bound.name), "-", "-", "does not apply"
    marks = {
        "indicative": bound.status == "indicative",
        "best": bound.name == cert.best,
        "vacuous": bound.vacuous,
        "not informative": not bound.vacuous and bound.value >= cert.baseline,
    }
    status = ", ".join(mark for mark, applies in marks.items() if applies) or "informative"
    return bound_label(bound.name), text_above(bound.value), text_above(bound.delta), status


def _workings(bound: Bound) -> str:
    if not bound.terms:
        return ""
    given = ", ".join(f"{name} {_quantity(value)}" for name, value in bound.given.items())
    return "; ".join(part for part in (format_terms(bound.terms), given) if part)


def _quantity(value: float | Magnitude) -> str:
    if isinstance(value, Magnitude):
        return value.rounded_up(4)
    return f"{value:,}" if isinstance(value, int) else as_number(value)


def _bound_notes(cert: Findings) -> list[str]:
    """Return each note once, after the names of the bounds that share it."""
    names: dict[str, list[str]] = {}
    for bound in cert.bounds.values():
        names.setdefault(bound.note, []).append(bound.name)
    return [f"{', '.join(shared)}: {note}" for note, shared in names.items() if note]


def as_number(value: float | None, text: Callable[..., str] = text_near, digits: int = 3) -> str:
    """Write 8.31 or 149,060, rounded as ``text`` rounds. Whole digits are all kept."""
    if value is None:
        return "-"
    whole = len(f"{abs(value):.0f}") if abs(value) < 1e15 else 0
    return format_number(float(text(value, max(digits, whole))), digits)


def _at_most(value: float | None) -> str:
    return "-" if value is None else f"at most {as_number(value, text_above)}"


def _percent(share: Decimal) -> str:
    return f"{(share * 100).normalize():f}%"


def as_percent(value: float, text: Callable[..., str] = text_near, digits: int = 3) -> str:
    """Write a share as 2.89%, rounded as ``text`` rounds."""
    return _percent(Decimal(text(value, digits)))


def as_confidence(delta: float) -> str:
    """Write ``1 − delta`` as 95%, rounded down."""
    return _percent(1 - Decimal(text_above(delta, 3)))


def _range(cert: Findings) -> str:
    """Write the labels' range, with enough digits to tell its ends apart."""
    low, high = cert.y_range or (-math.inf, math.inf)
    digits = 5 + max(round(math.log10(max(abs(low), abs(high)) / (high - low))), 0)
    return f"the range {as_number(low, digits=digits)} to {as_number(high, digits=digits)}"
