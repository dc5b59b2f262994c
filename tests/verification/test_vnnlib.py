"""VNN-LIB files, against a direct evaluation of their formulas at random points."""

import gzip
import operator
import random
import tracemalloc

import numpy as np
import pytest
from network_cases import Forward, linear

import dagnorm as dn
from dagnorm.verification.vnnlib.reading import PropertyFile

DECLARED = "".join(f"(declare-const {name} Real)\n" for name in ("X_0", "X_1", "Y_0", "Y_1"))
BOX = "(assert (and (>= X_0 -1) (<= X_0 1)))\n(assert (and (>= X_1 (- 1)) (<= X_1 1.0e0)))\n"
VERSION_2 = """(vnnlib-version <2.0>)
(declare-network f (declare-input X float32 [1,2]) (declare-output Y float32 [1,2]))
(assert (and (>= X[0,0] -1.0) (<= X[0,0] 1.0) (== X[0,1] 0.5)))
(assert (or (>= Y[0,0] 3.0) (<= (* 2.0 Y[0,1]) (- 1.0 Y[0,0] 2.0))))
"""
COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}


@pytest.fixture
def read(tmp_path):
    def properties(content):
        path = tmp_path / "p.vnnlib"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return PropertyFile(path).properties([(2,)], [(2,)])

    return properties


def random_formula(rng, points, depth):
    """Return its text, and whether each of the points (X_0, X_1, Y_0, Y_1) satisfies it."""
    if depth == 0:
        name, limit, at = rng.choice([*COMPARISONS]), rng.randint(-3, 3) / 4, rng.randrange(2)
        term, values = rng.choice(
            [
                (f"(* -2 X_{at})", -2 * points[:, at]),
                (f"X_{at}", points[:, at]),
                (f"(- Y_{at} (/ Y_1 4) 0.25)", points[:, 2 + at] - points[:, 3] / 4 - 0.25),
                ("(+ Y_0 (* Y_1 2))", points[:, 2] + 2 * points[:, 3]),
            ]
        )
        return f"({name} {term} {limit})", COMPARISONS[name](values, limit)
    texts, truths = zip(*(random_formula(rng, points, depth - 1) for _ in range(2)), strict=True)
    name = rng.choice(["and", "or"])
    text, truth = f"({name} {' '.join(texts)})", (np.all if name == "and" else np.any)(truths, 0)
    return (f"(not {text})", ~truth) if rng.random() < 0.2 else (text, truth)


@pytest.mark.parametrize("seed", range(20))
def test_boxes_and_sets_hold_exactly_the_points_that_satisfy_the_formula(read, seed):
    points = np.random.default_rng(seed).integers(-4, 5, (2000, 4)) / 4  # many lie on an edge
    text, truth = random_formula(random.Random(seed), points, 3)
    x, y, found = points[:, :2], points[:, 2:], np.zeros(len(points), bool)
    for claim in read(f"{DECLARED}{BOX}(assert (or (>= Y_0 9) {text}))"):
        inside = ((claim.low <= x) & (x <= claim.high)).all(1)
        for A, b in claim.unsafe:
            found |= inside & (y @ A.T <= b).all(1)
    assert (found == truth).all()


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", " ; déjà (vu\r").encode("cp1252"),
        lambda text: f"(set-logic QF_LRA)\n{text}\n(check-sat)".replace(" ", "\t"),
    ],
)
def test_a_file_as_people_save_it(read, saved):
    (claim,) = read(saved(f"{DECLARED}{BOX}(assert (<= Y_0 Y_1))"))
    ((A, b),) = claim.unsafe
    assert (
        np.array([claim.low, claim.high, A[0]]).tolist() == [[-1, -1], [1, 1], [1, -1]] and b == 0
    )


def test_version_2(read):
    (claim,) = read(VERSION_2)
    assert (claim.low.tolist(), claim.high.tolist()) == ([-1, 0.5], [1, 0.5])
    assert [(A.tolist(), b.tolist()) for A, b in claim.unsafe] == [
        ([[-1, 0]], [-3]),
        ([[1, 2]], [-1]),
    ]


def test_a_strict_inequality_is_not_violated_by_a_tie(tmp_path):
    path, model = tmp_path / "p.vnnlib", linear([1.0, 0], [0, 1.0])
    path.write_text(f"{DECLARED}{BOX}(assert (<= Y_0 -1))")
    assert dn.verify(model, path).counterexample[0] == -1
    path.write_text(f"{DECLARED}{BOX}(assert (< Y_0 -1))")
    assert dn.verify(model, path).verdict == "unknown"


def test_version_2_must_declare_the_models_own_shape(tmp_path):
    """The same six numbers in another shape would be a property of other inputs."""
    path, model = tmp_path / "p.vnnlib", Forward(lambda _, x: x[:, 1, :1])

    def write(rows, columns):
        text = f"(declare-input X float32 [{rows},{columns}]) (declare-output Y float32 [1])"
        text = f"(vnnlib-version <2.0>)\n(declare-network f {text})\n(assert (>= Y[0] 0.5))\n"
        for i, j in np.ndindex(rows, columns):
            high = float((i, j) == (1, 0))
            text += f"(assert (and (>= X[{i},{j}] 0.0) (<= X[{i},{j}] {high})))\n"
        path.write_text(text)

    write(2, 3)
    assert dn.verify(model, path).counterexample[1, 0] >= 0.5
    write(3, 2)
    with pytest.raises(dn.DagnormError, match=r"line 2: The inputs are declared with the shapes"):
        dn.verify(dn.capture(model, (2, 3)), path)


def test_thousands_of_unsafe_sets_are_decided_in_little_memory(tmp_path):
    path = tmp_path / "p.vnnlib"
    choices = (f"(assert (or (>= Y_0 {5 + k}) (>= Y_1 {5 + k})))" for k in range(11))
    path.write_text(DECLARED + BOX + "".join(choices))
    net = dn.capture(linear([1.0, 0], [0, 1.0]), (2,))
    tracemalloc.start()
    verdict, (_, peak) = dn.verify(net, path).verdict, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert verdict == "holds" and peak < 2**27


WIDE_CHOICE = "(and " + "(or (<= Y_0 0) (<= Y_1 0))" * 16 + ")\n"
MANY_CHOICES = "(assert (or (<= Y_0 0) (<= Y_1 0)))\n" * 40


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (DECLARED + "(assert (<= X_0 1))(assert (<= Y_0 0))", "line 1: X_0 has no lower end"),
        (DECLARED + "(declare-const X_2 Real)", "line 5: .*3 inputs, but the network has 2"),
        (DECLARED.replace("Y_1", "Y_2"), "line 4: Number the outputs from 0 to 1"),
        (DECLARED + BOX + "(assert (<= (* Y_0 Y_1) 0))", "line 7: This term is not linear"),
        (DECLARED + BOX + "(assert (<= (/ Y_0 0) 0))", "line 7: This term is not linear"),
        (DECLARED + BOX + "(assert (<= (abs Y_0) 0))", "line 7: Only linear terms"),
        (DECLARED + BOX + "(assert (<= X_0 Y_0))", "line 7: The inputs must lie in boxes"),
        (DECLARED + BOX + "(assert (<= Y_7 0))", "line 7: 'Y_7' is no number or declared"),
        (DECLARED + BOX + "(assert (<= Y_0 nan))", "line 7: Numbers must be finite"),
        (DECLARED + BOX + "(assert (<= Y_0 0)", "line 7: This bracket is never closed"),
        (DECLARED + BOX + "(assert (or))", "line 7: The arguments"),
        (DECLARED + BOX + "(assert (and (>= X_0 2) (<= Y_0 0)))", "No input meets"),
        (DECLARED + BOX, "Nothing is asserted of the outputs"),
        (DECLARED + BOX + MANY_CHOICES, "line 23: .*more than 100,000 alternatives"),
        (f"{DECLARED}{BOX}(assert (or {WIDE_CHOICE * 60}))", "line 8: .*100,000 alternatives"),
        (
            VERSION_2.replace("Y float32", "Y int32").split("(assert (or")[0]
            + "(assert (<= Y[0,0] 1))",
            "line 2: .*as floats",
        ),
        (DECLARED + "(assert " + "(not " * 5000, "line 5: More than 100 brackets"),
        ("(declare-const x Int)", "line 1: Declare inputs as"),
        ("a,b\n1,2", r"line 1: Expected '\('"),
        (gzip.compress((DECLARED + BOX).encode())[:-12], "Cannot unpack"),
        (VERSION_2.replace("(>= Y[0,0]", "(>= Z[0,0]"), "line 4: Undeclared variable"),
        (VERSION_2.replace("2.0 Y", "Y[0,0] Y"), "line 4: This term is not linear"),
        (VERSION_2[:-5], "line 4: Parse error"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_file_is_explained_with_its_line(read, content, message):
    with pytest.raises(dn.DagnormError, match=message):
        read(content)
