"""Answering one row and many, beside CatBoost. Both run on one thread, timed by the processor."""

import time
from functools import partial

from datasets import split
from estimator import catboost, ours, prepared
from harness import duration, markdown, medians, print_header
from threadpoolctl import threadpool_limits

TABLES = "diamonds", "SaratogaHouses", "ames"
MANY_ROWS, SINGLE_ROWS = 100_000, 100


def against_catboost():
    print_header("Table", "Work", "Time", "Baseline", "Ratio")
    for name in TABLES:
        X, X_test, y, _ = split(name)
        with threadpool_limits(1):
            model = ours(name, X, random_state=0).fit(X, y)
            rival = catboost(name, X).fit(prepared("CatBoost", X, X), y)
            compare_answers(f"{name}, {X.shape[1]} columns", model, rival, X_test)


def compare_answers(title, model, rival, X):
    """Both get the same frames, with categories as text, as new rows usually come."""
    rival_predict = partial(rival.predict, thread_count=1)
    X = prepared("CatBoost", X, X)
    frames = [X.iloc[[row]].copy() for row in range(SINGLE_ROWS)]
    records = X[:SINGLE_ROWS].to_dict("records")
    many = X.sample(MANY_ROWS, replace=True, random_state=0)
    # The rival is faster on many rows whose categories are coded already.
    coded = many.astype(dict.fromkeys(many.select_dtypes(exclude="number"), "category"))

    def each(predict, rows):
        return lambda: [predict(row) for row in rows]

    def show(work, seconds, baseline, baseline_seconds):
        beside = f"{baseline}, {duration(baseline_seconds)}"
        print(markdown(title, work, duration(seconds), beside, f"{seconds / baseline_seconds:.2f}"))

    works = each(model.predict, frames), each(model.predict, records), each(rival_predict, frames)
    frame, record, theirs = medians(*works, repeats=5, clock=time.process_time)
    show("One row, as a frame", frame / SINGLE_ROWS, "CatBoost", theirs / SINGLE_ROWS)
    show("One row, as a record", record / SINGLE_ROWS, "CatBoost's frame", theirs / SINGLE_ROWS)

    works = [partial(it, rows) for it in (model.predict, rival_predict) for rows in (many, coded)]
    text, codes, their_text, their_codes, explained = medians(
        *works, partial(model.explain, many), repeats=1, clock=time.process_time
    )
    show(f"{MANY_ROWS:,} rows", text, "CatBoost", their_text)
    show(f"{MANY_ROWS:,} rows, as `category`", codes, "CatBoost", their_codes)
    show(f"`explain`, {MANY_ROWS:,} rows", explained, "`predict`", text)
