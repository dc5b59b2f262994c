"""Each operator, over its attributes, against onnxruntime."""

from itertools import product

import numpy as np
import pytest
from onnx_cases import agreeing, floats, ints, model, onnx, run, saved, single, weights

import dagnorm as dn


def case(op, shape, *constants, **attributes):
    name = "-".join([op, *(f"{key}={value}" for key, value in attributes.items())])
    return pytest.param(op, shape, constants, attributes, id=name.replace(" ", ""))


IMAGE = (4, 7, 6)
SAME = ["SAME_UPPER", "SAME_LOWER", "VALID"]
CASES = [
    *(
        case(op, [9])
        for op in ["Abs", "Celu", "Elu", "HardSigmoid", "HardSwish", "Identity", "LeakyRelu"]
    ),
    *(
        case(op, [9])
        for op in ["Dropout", "Mish", "Neg", "Relu", "Selu", "Sigmoid", "Softplus", "Tanh"]
    ),
    *(case(op, [9], alpha=0.3) for op in ("Celu", "Elu", "LeakyRelu", "Selu")),
    *(case("Gelu", [9], approximate=form, opset=20) for form in ("none", "tanh")),
    *(case("HardSigmoid", [9], alpha=a, beta=b) for a, b in [(0.4, 0.1), (-1.0, 1.5), (0.0, 0.3)]),
    case("Swish", [9], alpha=1.7, opset=24),
    case("ThresholdedRelu", [9], alpha=0.0),
    case("Shrink", [9], bias=0.7, lambd=0.7),
    case("PRelu", IMAGE, weights(4, 1, 1)),
    case("Clip", [9], min=-1.0, opset=9),
    case("Clip", [9], None, floats(1)),
    case("Clip", [9], floats(-np.inf), floats(1)),
    case("Clip", [9], floats(2), floats(1)),
    case("Clip", [9]),
    *(case(op, IMAGE, weights(7, 1), weights(6)) for op in ("Max", "Min", "Sum", "Mean")),
    *(case(op, [1, 6], weights(7, 1)) for op in ("Add", "Sub", "Mul", "Div")),
    case("BatchNormalization", IMAGE, *weights(3, 4), weights(4) ** 2, epsilon=0.1),
    *(case("MatMul", IMAGE, weights(*shape)) for shape in [(6,), (6, 2), (4, 6, 2)]),
    case("Gemm", [5], weights(5, 3), weights(1, 3), alpha=0.5, beta=-2.0),
    case("Gemm", [5], weights(3, 5), transB=1),
    case("Einsum", IMAGE, weights(6, 2), equation="...j,jk"),
    case("Einsum", IMAGE, weights(4, 6, 3), equation="bhij, hjk -> bkih"),
    case("Einsum", IMAGE, weights(4, 2), weights(2, 6), equation="bchw,cr,rw->bh"),
    case("Einsum", IMAGE, weights(7, 5), equation="bchw,hk->bwh"),
    case("Einsum", IMAGE, equation="bchw->bwc"),
    case(
        "Conv", IMAGE, weights(6, 2, 3, 2), weights(6), group=2, pads=[2, 0, 1, 1], strides=[2, 1]
    ),
    case("Conv", (2, 9), weights(3, 2, 3), dilations=[2], pads=[3, 3]),
    case("Conv", (2, 4, 5, 3), weights(3, 2, 2, 2, 2), strides=[1, 2, 1]),
    *(case("Conv", IMAGE, weights(2, 4, 2, 3), auto_pad=how, strides=[2, 2]) for how in SAME),
    *(
        case(
            "ConvTranspose", IMAGE, weights(4, 3, 3, 4), weights(6), group=2, strides=[2, 3], **more
        )
        for more in [
            {"pads": [1, 1, 1, 1], "output_padding": [1, 2]},
            {"pads": [0, 2, 2, 0], "dilations": [2, 1]},
            {"pads": [3, 0, 0, 1], "output_padding": [1, 0]},
            {"output_shape": [14, 18]},
            {"output_shape": [16, 16], "auto_pad": "SAME_UPPER"},
            *({"auto_pad": how} for how in SAME),
        ]
    ),
    *(
        case(
            op, IMAGE, kernel_shape=[3, 2], strides=[2, 3], opset=19, ceil_mode=ceil, **more, **own
        )
        for op, own in [
            ("MaxPool", {}),
            ("AveragePool", {}),
            ("AveragePool", {"count_include_pad": 1}),
        ]
        for ceil in (0, 1)
        for more in [{}, {"pads": [1, 0, 2, 1]}, {"pads": [1, 1, 0, 1], "dilations": [2, 1]}]
    ),
    *(
        case(op, IMAGE, kernel_shape=[2, 3], strides=[2, 2], auto_pad=how)
        for op, how in product(["MaxPool", "AveragePool"], SAME)
    ),
    case("GlobalAveragePool", IMAGE),
    case("GlobalMaxPool", IMAGE),
    *(
        case(f"Reduce{op}", IMAGE, ints(1, -1), keepdims=keep)
        for op, keep in product(["Sum", "Mean", "Max", "Min", "L1"], [0, 1])
    ),
    case("ReduceMean", IMAGE, axes=[2], opset=11),
    case("ReduceSum", IMAGE, noop_with_empty_axes=1),
    *(case("Pad", IMAGE, ints(0, 1, 2, 0, 0, 0, 1, 3), mode=m) for m in ("reflect", "edge")),
    case("Pad", IMAGE, ints(2, 3), None, ints(-1), mode="wrap", opset=19),
    case("Pad", IMAGE, ints(0, 0, -2, 1, 0, 1, 1, -3), floats(2.5)),
    case("Pad", IMAGE, ints(0, 0, -2, 1, 0, 0, 1, -3), mode="edge"),
    case("Pad", IMAGE, pads=[0, 0, 1, 1, 0, 0, 0, 2], value=-1.0, opset=9),
    *(case("DepthToSpace", (8, 2, 3), blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
    case("SpaceToDepth", (2, 4, 6), blocksize=2),
    case("Transpose", IMAGE, perm=[0, 2, 3, 1]),
    case("Reshape", IMAGE, ints(0, -1, 0, 2)),
    case("Flatten", IMAGE),
    case("Unsqueeze", IMAGE, ints(-1, 1)),
    case("Squeeze", (1, 3, 1), axes=[1], opset=11),
    case("Expand", (1, 3), ints(4, 1)),
    case("Tile", IMAGE, ints(1, 2, 1, 3)),
    case("Slice", IMAGE, ints(1, -1), ints(99, -99), ints(2, -1), ints(2, -2)),
    case("Slice", IMAGE, ints(-99), ints(-99), ints(2), ints(-1)),
    case("Slice", IMAGE, starts=[1], ends=[-1], axes=[3], opset=9),
    case("Gather", IMAGE, ints([0, -1], [2, 2]), axis=2),
    case("Gather", IMAGE, np.int64(1), axis=-1),
    case("Trilu", IMAGE, np.int64(1), upper=0),
    case("Upsample", IMAGE, floats([1, 1, 2, 3]), opset=9),
    case("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 1.5], mode="linear", opset=7),
    case("Resize", IMAGE, floats([1, 1, 0.6, 1.7]), opset=10),
    case(
        "Resize", IMAGE, None, None, ints(9, 9), axes=[2, 3], keep_aspect_ratio_policy="not_larger"
    ),
    case("Resize", IMAGE, None, floats([1, 1, 0.5, 0.4]), mode="linear", antialias=1),
    case("Resize", IMAGE, None, floats([1, 1, 2, 1.5]), mode="cubic", exclude_outside=1),
    case("Scaler", [3], offset=[1.0, 2.0, 3.0], scale=[2.0, 0.5, 1.0], domain="ai.onnx.ml"),
]


@pytest.mark.parametrize(("op", "shape", "constants", "attributes"), CASES)
def test_an_operator_computes_what_onnxruntime_does(op, shape, constants, attributes, tmp_path):
    network = agreeing(saved(single(op, shape, *constants, **attributes), tmp_path))
    assert float(dn.path_norm(network)) < np.inf


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "coordinates",
    ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"],
)
def test_resizing_agrees_in_every_mode(mode, coordinates, tmp_path):
    roundings = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
    amounts = [[floats([2, 0.5])], [floats([1.3, 2.6])], [None, ints(11, 1)], [None, ints(3, 15)]]
    for rounding, amount in product(roundings if mode == "nearest" else roundings[:1], amounts):
        settings = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
        built = single("Resize", IMAGE, None, *amount, mode=mode, axes=[2, 3], opset=19, **settings)
        agreeing(saved(built, tmp_path))


@pytest.mark.parametrize(
    ("size", "count", "rounding", "coordinates"),
    [(14, 19, "floor", "half_pixel"), (20, 6, "ceil", "half_pixel"), (7, 2, "ceil", "asymmetric")],
)
def test_a_tie_between_pixels_goes_the_stated_way(size, count, rounding, coordinates, tmp_path):
    settings = {"coordinate_transformation_mode": coordinates, "axes": [2]}
    settings["nearest_mode"] = f"round_prefer_{rounding}"
    agreeing(saved(single("Resize", (1, size), None, None, ints(count), **settings), tmp_path))


GRAPHS = {
    "shape arithmetic": """
        s = Shape(x) n = Gather(s, zero) c = Gather(s, one) half = Div(c, two)
        n1 = Unsqueeze(n, front) h1 = Unsqueeze(half, front)
        target = Concat<axis=0>(n1, h1, last) y = Reshape(x, target)""",
    "uneven split": "a, b = Split<axis=2, num_outputs=2>(x) y = Sub(b, a)",
    "sequence": "parts = SplitToSequence<axis=2, keepdims=0>(x) y = SequenceAt(parts, one)",
    "maximum of three": "a = Neg(x) b = Tanh(x) y = Max(a, b, x)",
    "constant on the left": "y = MatMul(w, x)",
    "constant mask": "mask = Greater(row, origin) y = Where(mask, x, row)",
    "computed weight": """
        norm = ReduceL2(w, last) unit = Div(w, norm) gate = Softmax(unit) y = MatMul(gate, x)""",
    "class token": """
        n = Shape<end=1>(x) s = Concat<axis=0>(n, ones) token = Expand(row, s)
        y = Concat<axis=1>(token, x)""",
    "branch on a shape": """
        s = Shape(x) c = Gather(s, one) small = Less(c, two)
        y = If(small) <then_branch = a () => (p) { p = Sigmoid(x) },
                       else_branch = b () => (q) { q = Relu(x) }>""",
    "time first": "t = Transpose<perm=[1,0,2]>(x) r = Relu(t) y = Transpose<perm=[1,2,0]>(r)",
    "quantised weights": "real = DequantizeLinear<axis=0>(steps, scales) y = MatMul(real, x)",
    "minus infinity before a maximum": """
        p = Pad(x, edges, lowest) y = MaxPool<kernel_shape=[2], strides=[2]>(p)""",
    "leaky by choice": "up = Greater(x, origin) low = Mul(x, tenth) y = Where(up, x, low)",
    "hardswish by relu6": """
        a = Add(x, three) b = Clip(a, origin, six) c = Mul(x, b) y = Div(c, six)""",
}
CONSTANTS = {
    **{name: np.int64(i) for i, name in enumerate(["zero", "one", "two"])},
    "front": ints(0),
    "last": ints(-1),
    "ones": ints(1, 1),
    "w": weights(2, 4),
    "origin": floats(0),
    "edges": ints(0, 0, 0, 0, 0, 1),
    "lowest": floats(-np.inf),
    "tenth": floats(0.1),
    "three": floats(3),
    "six": floats(6),
    "row": weights(3),
    "steps": (50 * weights(2, 4)).astype(np.int8),
    "scales": weights(2),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_computes_what_onnxruntime_does(name, tmp_path):
    agreeing(saved(model("(float[N,4,3] x) => (y)", GRAPHS[name], **CONSTANTS), tmp_path))


def test_entries_are_picked_and_overwritten_by_constant_indices(tmp_path):
    body = """
        a = GatherND(x, pairs)  b = Relu(a)  c = ScatterND(x, others, b)
        y = GatherElements<axis=2>(c, at)
    """
    indices = {"pairs": ints([[0, 3], [0, 0]]), "others": ints([[0, 1], [0, -2]])}
    built = model("(float[1,4,3] x) => (y)", body, at=ints([[2, 0]] * 4), **indices)
    agreeing(saved(built, tmp_path), rows=1)


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 28, reason="SpaceToDepth has no mode yet")
@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_space_to_depth_undoes_depth_to_space_in_both_orders(mode, tmp_path):
    settings = f'<blocksize=2, mode="{mode}">'
    body = f"a = DepthToSpace{settings}(x)  y = SpaceToDepth{settings}(a)"
    built = model("(float[N,8,2,3] x) => (y)", body, opset=28)
    agreeing(saved(built, tmp_path), oracle=lambda path, batches: batches)


@pytest.mark.parametrize(("slope", "shift"), [(0.2, 0.5), (0.4, 0.1), (1 / 6, 0.5)])
def test_a_hard_sigmoid_has_the_mass_of_its_two_kinks(slope, shift, tmp_path):
    network = dn.load_onnx(saved(single("HardSigmoid", [1], alpha=slope, beta=shift), tmp_path))
    kinks = [-shift / slope, (1 - shift) / slope]
    mass = shift + slope + 3 * sum(slope * (1 + abs(kink)) for kink in kinks)
    assert float(dn.weighted_path_norm(network)) == pytest.approx(mass)
    assert float(dn.lipschitz_bound(network)) == pytest.approx(slope)


def test_a_keras_style_network_has_the_norm_of_its_absolute_copy(tmp_path):
    """At base 1, the norm of a ReLU network is its output on ones once no weight is negative."""
    body = """
        a = Transpose<perm=[0,3,1,2]>(x) b = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(a, k, kb)
        c = Relu(b) d = ConvTranspose<pads=[0,1,1,0]>(c, up) e = Transpose<perm=[0,2,3,1]>(d)
        f = Reshape(e, flat) g = MatMul(f, w) y = Add(g, wb)"""
    arrays = {"k": weights(4, 2, 3, 3), "kb": weights(4), "up": weights(4, 2, 2, 2)}
    arrays |= {"w": weights(18, 3), "wb": weights(3)}

    def build(arrays):
        return saved(
            model("(float[N,6,6,2] x) => (y)", body, flat=ints(-1, 18), **arrays), tmp_path
        )

    network = agreeing(build(arrays))
    absolute = build({name: np.abs(array) for name, array in arrays.items()})
    (mass,) = run(absolute, [np.ones((1, 6, 6, 2), np.float32)])
    assert float(dn.path_norm(network)) == pytest.approx(mass.sum(), rel=1e-5)
    assert float(dn.path_norm(network.expand())) == pytest.approx(mass.sum(), rel=1e-5)
    shares = dn.saliency(network)
    assert {name: tuple(share.shape) for name, share in shares.items()} == {
        name: array.shape for name, array in arrays.items()
    }
    assert float(shares["w"].sum() + shares["wb"].sum()) == pytest.approx(1)
