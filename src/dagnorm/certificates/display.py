"""A certificate as a document. Upper bounds print rounded up, and lower bounds down."""

from dagnorm.bounds.formula import spelled
from dagnorm.bounds.rounding import text_above, text_below
from dagnorm.certificates.records import Bound, Findings
from dagnorm.document import Document, Items, Table, counted
from dagnorm.magnitude import Magnitude

_HEADER = ("bound", "risk at most", "delta", "status")
_RISK = {"regression": "risk (half the unit-scale MSE)", "classification": "error rate"}
_RMSE = "RMSE in the label's units"
Row = tuple[str, ...]


def describe(cert: Findings) -> Document:
    """Return what a certificate says. A command may put its verdict and blocks among its own."""
    bounds = cert.bounds.values()
    rows = [_bound_row(bound, cert) for bound in bounds]
    blocks: list[Table | Items] = [
        Table("What is certified", _results(cert))
        if _certifies(cert)
        else Table("What was measured", _measurements(cert)),
        Table("Bounds", rows, _HEADER, details=[_workings(bound) for bound in bounds]),
        Items("Notes on the bounds", _notes(cert)),
        Items("Conditions", cert.conditions),
    ]
    return Document(_title(cert), _verdict(cert), blocks)


def bound_label(name: str) -> str:
    """Return a bound's key in `Certificate.bounds`, with its theorem if it is the paper's."""
    return name + {"a_posteriori": " (Theorem 2)", "a_priori": " (Theorem 3)"}.get(name, "")


def _title(cert: Findings) -> str:
    rows = counted(cert.n, "hold-out row" if cert.sample == "holdout" else "training row")
    return f"Certificate for {cert.task} on {rows}, at delta = {cert.delta:g}"


def _certifies(cert: Findings) -> bool:
    return any(bound.status == "certified" for bound in cert.bounds.values())


def _verdict(cert: Findings) -> str:
    if cert.informative:
        return "Informative: the model is better than the best constant predictor."
    if cert.best is not None:
        return "Not informative: it does not show that the model beats a constant predictor."
    if _certifies(cert):
        return "Vacuous: no bound is below the largest possible loss."
    return "Nothing is certified: the bounds are only indicative."


def _results(cert: Findings) -> list[Row]:
    def upper(bound: float, measured: float) -> str:
        return f"at most {text_above(bound)} (measured: {text_above(measured)})"

    rows: list[Row] = [(_RISK[cert.task], upper(cert.risk, cert.empirical_risk))]
    if cert.rmse is not None and cert.empirical_rmse is not None:
        rows.append((_RMSE, upper(cert.rmse, cert.empirical_rmse)))
        rows.append(
            ("R²", "not certified" if cert.r2 is None else f"at least {text_below(cert.r2)}")
        )
    floor = f"at least {text_below(cert.baseline)} (delta: {cert.baseline_delta:.4g})"
    return [*rows, ("risk of the best constant", floor), *_clipping(cert)]


def _measurements(cert: Findings) -> list[Row]:
    """Whatever leaves the bounds indicative also leaves the baseline without a guarantee."""
    values = {_RISK[cert.task]: cert.empirical_risk, _RMSE: cert.empirical_rmse}
    rows = [(name, text_above(value)) for name, value in values.items() if value is not None]
    return [*rows, *_clipping(cert)]


def _clipping(cert: Findings) -> list[Row]:
    counts = f"{cert.clipped_inputs:,} in their inputs, {cert.clipped_labels:,} in their label"
    return [("rows clipped", counts)] if cert.clipped_inputs or cert.clipped_labels else []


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
    return bound_label(bound.name), text_above(bound.value), f"{bound.delta:.4g}", status


def _workings(bound: Bound) -> str:
    if not bound.terms:
        return ""
    given = ", ".join(f"{name} {_quantity(value)}" for name, value in bound.given.items())
    return "; ".join(part for part in (spelled(bound.terms), given) if part)


def _quantity(value: float | Magnitude) -> str:
    if isinstance(value, Magnitude):
        return value.rounded_up(4)
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def _notes(cert: Findings) -> list[str]:
    """Return each note once, after the names of the bounds that share it."""
    names: dict[str, list[str]] = {}
    for bound in cert.bounds.values():
        names.setdefault(bound.note, []).append(bound.name)
    return [f"{', '.join(shared)}: {note}" for note, shared in names.items() if note]
