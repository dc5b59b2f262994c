import gzip

import numpy as np
import pytest
from garbling import survivors
from onnx_cases import agreeing, ints, model, onnx, saved, weights
from torch import nn

import dagnorm as dn


def small(shape="N,2,6,6"):
    body = """
        c = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w, b)
        r = Relu(c)
        p = MaxPool<kernel_shape=[2,2]>(r)
        f = Reshape(p, s)
        y = Gemm<transB=1>(f, v)
    """
    tensors = {"w": weights(2, 2, 3, 3), "b": weights(2), "s": ints(-1, 8), "v": weights(3, 8)}
    return model(f"(float[{shape}] x) => (float[N,3] y)", body, **tensors)


def with_external_data(folder):
    path = folder / "model.onnx"
    onnx.save(small(), path, save_as_external_data=True, location="w.bin", size_threshold=64)
    return path


def test_external_data_is_read_from_beside_the_file(tmp_path):
    inline = dn.path_norm(dn.load_onnx(saved(small(), tmp_path)))
    assert dn.path_norm(agreeing(with_external_data(tmp_path))) == inline


@pytest.mark.parametrize(("kept", "cause"), [(None, "no external data"), (100, "cut short")])
def test_lost_external_data_is_named(kept, cause, tmp_path):
    path, data = with_external_data(tmp_path), tmp_path / "w.bin"
    data.unlink() if kept is None else data.write_bytes(data.read_bytes()[:kept])
    with pytest.raises(dn.DagnormError, match=cause):
        dn.load_onnx(path)


def test_external_data_outside_the_folder_is_not_read(tmp_path):
    built = onnx.load(with_external_data(tmp_path), load_external_data=False)
    built.graph.initializer[0].external_data[0].value = "../w.bin"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "model.onnx").write_bytes(built.SerializeToString())
    with pytest.raises(dn.DagnormError, match="outside its own folder"):
        dn.load_onnx(tmp_path / "inner" / "model.onnx")


def test_open_sizes_need_a_shape(tmp_path, cli):
    path = saved(small("N,2,H,W"), tmp_path)
    assert "--input-shape" in cli("norm", path).err
    printed = cli("norm", path, "--input-shape", "2,6,6", "--json").json
    assert printed["path_norm"]["log10"] == dn.path_norm(agreeing(path, (2, 6, 6))).log10


def test_one_error_lists_every_node_that_is_in_the_way(tmp_path):
    built = model("(float[N,3] x) => (y)", "a = Floor(x)  b = Mul(x, a)  y = Exp(b)")
    with pytest.raises(dn.UnsupportedModelError, match=r"(?s)Floor.*Mul.*Exp"):
        dn.load_onnx(saved(built, tmp_path))


def test_a_graph_that_mixes_rows_is_refused(tmp_path):
    built = model("(float[N,3] x) => (y)", "m = ReduceMean(x, a)  y = Sub(x, m)", a=ints(0))
    with pytest.raises(dn.UnsupportedModelError, match="rows"):
        dn.load_onnx(saved(built, tmp_path))


def test_a_nan_is_named(tmp_path):
    built = model("(float[N,3] x) => (y)", "y = MatMul(x, head)", head=weights(3, 2) * np.nan)
    with pytest.raises(dn.DagnormError, match="head holds a NaN"):
        dn.load_onnx(saved(built, tmp_path))


def test_damage_gives_an_error_or_a_network_that_measures(tmp_path):
    norms = survivors(lambda path: dn.path_norm(dn.load_onnx(path)), saved(small(), tmp_path), 1500)
    assert all(norm >= 0 for norm in norms)


@pytest.mark.parametrize("step", ["Compress<axis=1>(s, keep)", "Unique(s)", "Tile(s, counts)"])
def test_an_output_of_unknown_size_is_refused_and_not_dropped(step, tmp_path):
    signature = "(float[1,3] x, int64[2] counts) => (float[1,3] a, b)"
    body = f"a = Relu(x)  s = Neg(x)  b = {step}"
    path = saved(model(signature, body, keep=np.array([True, False, True])), tmp_path)
    with pytest.raises(dn.UnsupportedModelError, match="cannot be measured"):
        dn.load_onnx(path)
    assert dn.path_norm(dn.load_onnx(path, output="a")) == 3


def test_nodes_may_come_in_any_order_but_not_in_a_cycle(tmp_path):
    wanted, built = dn.path_norm(dn.load_onnx(saved(small(), tmp_path))), small()
    built.graph.node.reverse()
    assert dn.path_norm(agreeing(saved(built, tmp_path))) == wanted
    with pytest.raises(dn.DagnormError, match="cycle"):
        dn.load_onnx(saved(model("(float[N,3] x) => (y)", "y = Add(x, a) a = Relu(y)"), tmp_path))


@pytest.mark.parametrize(
    ("inputs", "norm"),
    [("float x, float s", 2), ("float[N,3] x, float s", 6), ("float[4,3] x, float[3] s", 6)],
)
def test_an_input_needs_no_batch_axis(inputs, norm, tmp_path):
    path = saved(model(f"({inputs}) => (y)", "y = Sub(x, s)"), tmp_path)
    assert dn.path_norm(dn.load_onnx(path)) == norm


def test_rows_are_checked_beside_an_input_that_they_share(tmp_path):
    body = "m = ReduceMean(x, a)  y = Sub(m, s)"
    with pytest.raises(dn.UnsupportedModelError, match="rows"):
        dn.load_onnx(saved(model("(float[N,3] x, float s) => (y)", body, a=ints(0)), tmp_path))


@pytest.mark.parametrize(
    ("signature", "body", "cause"),
    [
        ("(float[N,3] x) => ()", "y = Relu(x)", "no output"),
        ("(float[N,3] x) => (y)", "y = Slice(x, a, a, a)", "empty"),
        ("(float[2,0] x) => (y)", "y = Relu(x)", "size 0"),
        ("(float[3,4] x, float[4,3] w) => (y)", "y = MatMul(x, w)", "product of two"),
        ("(float[3,4] x, float[2,4] w) => (y)", "y = Concat<axis=0>(x, w)", "one batch"),
    ],
)
def test_a_valid_file_is_refused_with_its_true_cause(signature, body, cause, tmp_path):
    with pytest.raises(dn.UnsupportedModelError, match=cause):
        dn.load_onnx(saved(model(signature, body, a=ints(1)), tmp_path))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("last", ["Ridge", "MLP"])
def test_a_pipeline_with_an_imputer_and_chosen_columns(last, tmp_path):
    skl2onnx = pytest.importorskip("skl2onnx")
    from sklearn import compose, impute, linear_model, neural_network, pipeline, preprocessing

    X, scaler = weights(30, 4), preprocessing.StandardScaler()
    columns = compose.make_column_transformer((scaler, [3, 0]), ("passthrough", [1]))
    end = linear_model.Ridge() if last == "Ridge" else neural_network.MLPRegressor(max_iter=1)
    fitted = pipeline.make_pipeline(columns, impute.SimpleImputer(), end).fit(X, X[:, 0])
    path = saved(skl2onnx.to_onnx(fitted, X[:1]), tmp_path)
    network = agreeing(path, oracle=lambda _, rows: [fitted.predict(rows[0])[:, None]])
    assert np.asarray(dn.lipschitz_bound(network, per="input"))[2] == 0


def test_each_branch_has_names_of_its_own(tmp_path):
    def choice(name, weight):
        branch = f"g () => (float[1] t) <float[1] w = {{{weight}}}> {{ t = Neg(w) }}"
        return f"{name} = If(yes) <then_branch = {branch}, else_branch = {branch}>"

    body = f"{choice('a', 2)} {choice('b', 100)} u = Mul(x, a) y = Mul(u, b)"
    built = model("(float[N,1] x) => (y)", body, yes=True)
    assert dn.lipschitz_bound(agreeing(saved(built, tmp_path))) == 200


@pytest.mark.parametrize(
    "body",
    [
        "s = ReduceSum(x, first) y = Sum(x, s, b)",
        "n = Shape<end = 1>(x) f = Cast<to = 1>(n) u = Div(x, f) y = Add(u, b)",
        """n = Shape<end = 1>(x) big = Greater(n, many) y = If(big) <
            then_branch = g () => (t) { t = Sub(x, b) }, else_branch = h () => (e) { e = Add(x, b) }
        >""",
    ],
)
def test_a_file_whose_rows_depend_on_the_batch_is_refused(body, tmp_path):
    signature = "(float[N,1] x, float[1,1] b) => (y)"
    built = model(signature, body, first=ints(0), many=ints(1000))
    with pytest.raises(dn.UnsupportedModelError, match="mixes the rows"):
        dn.load_onnx(saved(built, tmp_path))


def test_a_half_precision_file_has_no_lipschitz_bound(tmp_path):
    built = model("(float[N,1] x) => (y)", "h = Cast<to = 10>(x) y = Cast<to = 1>(h)")
    with pytest.raises(dn.UnsupportedModelError, match="float16"):
        dn.lipschitz_bound(dn.load_onnx(saved(built, tmp_path)))


def test_a_gzipped_file_is_read_within_the_size_limit(tmp_path, monkeypatch):
    built = model("(float[N,3] x) => (y)", "y = MatMul(x, w)", w=np.ones((3, 1000), np.float32))
    path = tmp_path / "model.onnx.gz"
    path.write_bytes(gzip.compress(built.SerializeToString()))
    assert float(dn.path_norm(dn.load_onnx(path))) == pytest.approx(3000)

    monkeypatch.setattr("dagnorm.frontends.onnx.file.MAX_BYTES", 5000)
    with pytest.raises(dn.DagnormError, match="decompresses to more"):
        dn.load_onnx(path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(dn.DagnormError, match="cannot be decompressed"):
        dn.load_onnx(path)


def test_an_old_opset_matters_only_where_an_operator_has_changed(tmp_path):
    agreeing(saved(model("(float[N,3] x) => (y)", "y = Relu(x)", 6), tmp_path))
    with pytest.raises(dn.UnsupportedModelError, match="older than opset 7"):
        dn.load_onnx(saved(model("(float[N,3] x) => (y)", "y = Add(x, x)", 6), tmp_path))


@pytest.mark.parametrize(
    "step",
    [
        "y = Range(s, limit, limit)",
        "i = Cast<to=7>(s) y = Trilu(x, i)",
        "i = Cast<to=7>(s) y = Gather(x, i)",
        "i = Cast<to=7>(x) y = ai.onnx.ml.ArrayFeatureExtractor(x, i)",
    ],
)
def test_a_setting_that_depends_on_the_input_is_refused(step, tmp_path):
    built = model("(float[1,3] x, float s) => (y)", step, limit=np.float32(3))
    with pytest.raises(dn.UnsupportedModelError, match="cannot be measured"):
        dn.load_onnx(saved(built, tmp_path))


def test_a_gelu_whose_numbers_were_rounded_to_half_precision_is_recognised(tmp_path):
    body = """
        a = Mul(x, x) b = Mul(a, x) c = Mul(b, cubic) d = Add(x, c) e = Mul(d, root)
        f = Tanh(e) g = Add(f, one) h = Mul(x, half) y = Mul(h, g)"""
    numbers = {"cubic": 0.044715, "root": (2 / np.pi) ** 0.5, "one": 1, "half": 0.5}
    halves = {name: np.float16(number) for name, number in numbers.items()}
    network = dn.load_onnx(saved(model("(float16[N,3] x) => (y)", body, **halves), tmp_path))
    wanted = dn.weighted_path_norm(nn.GELU("tanh"), (3,))
    assert float(dn.weighted_path_norm(network)) == pytest.approx(float(wanted), rel=2e-3)
