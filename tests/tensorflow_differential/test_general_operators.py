"""Single operators against TensorFlow: on constants, on fed data of open sizes, and with every operand fed."""

import inspect
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import convflow as cf

tf = pytest.importorskip("tensorflow")

NAN, INF = np.nan, np.inf
EDGES = np.float32([0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2, 2.5, -2.5, 7.25, -7.25, 1e-3, 30, INF, -INF, NAN])
pytestmark = pytest.mark.usefixtures("guard_pages")


class Several(list):
    """The tensors of an input that is a list."""


def floats(*shape, dtype=np.float32):
    return np.random.default_rng(len(shape) + sum(shape)).standard_normal(shape).astype(dtype)


def ints(limit, *shape):
    return np.random.default_rng(limit + sum(shape)).integers(0, limit, shape).astype(np.int32)


def as_array(data):
    """Lists and Python numbers become float32 and int32."""
    array = np.asarray(data)
    if isinstance(data, np.ndarray | np.generic):
        return array
    return array.astype(
        {"f": np.float32, "i": np.int32, "U": object}[kind] if (kind := array.dtype.kind) != "b" else bool
    )


def in_tensorflow(op, operands, attributes):
    """The graph, its feeds, which of them were given as arrays, and the outputs by name (None if it fails)."""
    feeds, data = {}, set()

    def placeholder(operand):
        if isinstance(operand, Several):
            return [*map(placeholder, operand)]
        array, name = as_array(operand), f"in{len(feeds)}"
        dtype = tf.as_dtype(array.dtype)
        feeds[name] = array.view(array.dtype[0]) if dtype.is_quantized else array
        data.update([name] * isinstance(operand, np.ndarray))
        return tf.compat.v1.placeholder(dtype, [None] * array.ndim if op == "Dequantize" else None, name)

    with tf.Graph().as_default() as graph:
        function = getattr(tf.raw_ops, op)
        inputs = dict(zip(inspect.signature(function).parameters, map(placeholder, operands), strict=False))
        results = [tf.identity(x) for x in tf.nest.flatten(function(**inputs, **attributes))]
    config = tf.compat.v1.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.compat.v1.Session(graph=graph, config=config) as session:
        try:
            expected = session.run({x.name: x for x in results}, {f"{name}:0": x.copy() for name, x in feeds.items()})
        except tf.errors.InvalidArgumentError:
            expected = dict.fromkeys(x.name for x in results)
    return graph, feeds, data, expected


def load(graph, feeds, fed):
    proto = graph.as_graph_def()
    for node in proto.node:
        if node.name in fed:
            node.attr["shape"].shape.CopyFrom(tf.TensorShape([None] * feeds[node.name].ndim).as_proto())
        elif node.name in feeds:
            node.op = "Const"
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(feeds[node.name]))
    return cf.load(proto.SerializeToString())


def compare(op, *operands, rtol=2e-5, atol=1e-6, **attributes):
    graph, feeds, data, expected = in_tensorflow(op, operands, attributes)
    for fed in dict.fromkeys(map(frozenset, [(), data, feeds])):

        def run(fed=fed):
            program = cf.compile(load(graph, feeds, fed), outputs=list(expected))
            return program.run({name: feeds[name] for name in fed}, seed=0)

        if next(iter(expected.values())) is None:
            with pytest.raises(cf.Error, match=op):
                run()
            continue
        for name, actual in run().items():
            wanted, note = np.asarray(expected[name]), f"{op} {attributes} fed {sorted(fed)}"
            if wanted.dtype.kind in "OS":
                wanted = np.vectorize(bytes.decode, otypes=[object])(wanted)
            assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape), note
            if wanted.dtype.kind in "fV":
                np.testing.assert_allclose(actual.astype(float), wanted.astype(float), rtol, atol, err_msg=note)
            else:
                np.testing.assert_array_equal(actual, wanted, note)


UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Digamma Elu Erf Erfc Exp Expm1 Floor Inv IsFinite IsInf
IsNan Lgamma Log Log1p Neg OnesLike Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh Softplus Softsign
Sqrt Square Tan Tanh ZerosLike Identity StopGradient Snapshot PreventGradient Shape Size Rank"""
BINARY = """Add AddV2 Atan2 Div DivNoNan Equal FloorDiv FloorMod Greater GreaterEqual Less LessEqual Maximum Minimum Mod
Mul MulNoNan NotEqual Pow RealDiv SquaredDifference Sub TruncateDiv TruncateMod Xdivy Xlog1py Xlogy"""
ON_INTEGERS = "BitwiseAnd BitwiseOr BitwiseXor Div FloorDiv FloorMod LeftShift Mod RightShift TruncateDiv TruncateMod"
GRADIENTS = "EluGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad SigmoidGrad SoftplusGrad SqrtGrad TanhGrad"


@pytest.mark.parametrize("op", UNARY.split())
def test_unary(op):
    compare(op, EDGES[:-3] if op in ("Digamma", "Relu6") else EDGES)


@pytest.mark.parametrize("op", BINARY.split())
def test_binary(op):
    compare(op, EDGES[:, None], EDGES)


@pytest.mark.parametrize("op", ON_INTEGERS.split())
def test_on_integers(op):
    compare(op, np.int32([[-7], [7], [0], [2**31 - 1]]), np.int32([-3, -1, 1, 2, 31, 40]))


@pytest.mark.parametrize("op", GRADIENTS.split())
def test_gradients(op):
    compare(op, floats(4, 5) * 4, floats(5, 4).T.copy() * 4)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 2e-5), (np.float64, 1e-11)])
def test_special_functions(dtype, rtol):
    wide = np.linspace(-8.3, 8.9, 301).astype(dtype)
    compare("Erfc", wide, rtol=rtol, atol=0)
    compare("Lgamma", np.concatenate([wide, wide * 1e3 + 9e3, dtype([1e-20, 1e20])]), rtol=rtol, atol=rtol)
    compare("Digamma", np.concatenate([wide[::7], wide * 1e3 + 9e3]), rtol=20 * rtol, atol=rtol)
    compare("Erfinv", np.linspace(-1, 1, 201).astype(dtype), rtol=rtol, atol=rtol)
    compare("Ndtri", np.concatenate([np.linspace(0, 1, 51), np.logspace(-35, -1)]).astype(dtype), rtol=rtol, atol=rtol)


X, CUBE, LABELS = floats(4, 5), floats(2, 3, 4), np.int32([0, 0, 2, 3])
WORDS = np.array([["Ab", " Ñu "], ["", "x1"]], object)
CASES = [
    ("AddN", Several([X, X * 2, X])),
    ("AddN", Several([X, X[:1]])),
    ("ApproximateEqual", X, X + np.float32([0, 1e-6, 1e-3, 0, 1])),
    ("Add", WORDS, WORDS[0]),
    ("Equal", WORDS, WORDS[0]),
    ("Equal", X, X[:, :3], {"incompatible_shape_error": False}),
    ("NotEqual", X, X[0], {"incompatible_shape_error": False}),
    *[("BiasAdd", x, floats(x.shape[1]), {"data_format": "NCHW"}) for x in (X, CUBE, floats(2, 3, 2, 2))],
    ("BiasAdd", CUBE, floats(4)),
    ("BiasAdd", CUBE, floats(1)),
    ("BiasAddGrad", CUBE),
    ("ClipByValue", X, -0.5, 0.25),
    ("Select", X > 0, X, -X),
    ("Select", X[:, 0] > 0, X, -X),
    ("Select", True, X, -X),
    ("Select", X[0] > 0, X, -X),
    ("SelectV2", X[0] > 0, X, 2.0),
    *[("Cast", X * 9, {"DstT": to}) for to in (tf.int32, tf.bool, tf.half, tf.bfloat16, tf.float64, tf.int8)],
    *[("Cast", X, {"DstT": to, "Truncate": True}) for to in (tf.half, tf.bfloat16)],
    *[("Bitcast", X, {"type": to}) for to in (tf.int32, tf.uint8, tf.int16)],
    ("Bitcast", ints(100, 3, 4).astype(np.int8), {"type": tf.float32}),
    ("Bitcast", ints(100, 3, 2) - 50, {"type": tf.int64}),
    ("PopulationCount", ints(999, 7) - 500),
    ("Invert", LABELS),
    ("Round", LABELS),
    ("Pow", LABELS, 3),
    ("LogicalAnd", X > 0, X[0] > 0),
    ("LogicalOr", X > 0, X[0] > 0),
    ("LogicalNot", X > 0),
    ("Bucketize", EDGES, {"boundaries": [-1.0, 0.5, 2.0]}),
    ("CheckNumerics", X, {"message": "m"}),
    ("CheckNumerics", EDGES, {"message": "m"}),
    *[(op, CUBE, [0, -1]) for op in ("Sum", "Prod", "Max", "Min", "Mean", "EuclideanNorm")],
    *[(op, floats(2, 0), 1, {"keep_dims": True}) for op in ("Sum", "Prod", "Max", "Min", "Mean")],
    *[(op, CUBE > -1, [1]) for op in ("All", "Any")],
    ("Sum", CUBE, np.int32([])),
    ("Sum", CUBE, 3),
    ("Mean", ints(99, 3, 4) - 60, 1),
    ("ArgMax", ints(3, 4, 5), -1),
    ("ArgMin", CUBE, 1, {"output_type": tf.int32}),
    *[
        (op, CUBE, -2, {"exclusive": exclusive, "reverse": reverse})
        for op, exclusive, reverse in itertools.product(["Cumsum", "Cumprod"], [False, True], [False, True])
    ],
    ("MatMul", X, floats(3, 4), {"transpose_a": True, "transpose_b": True}),
    ("MatMul", X, X),
    ("MatMul", ints(9, 2, 3), ints(9, 3, 4)),
    ("BatchMatMul", CUBE, CUBE, {"adj_y": True}),
    ("BatchMatMulV2", CUBE, floats(5, 1, 3, 2), {"adj_x": True}),
    ("BatchMatMulV3", ints(99, 2, 3).astype(np.int8), ints(99, 3, 4).astype(np.int8), {"Tout": tf.int32}),
    ("Einsum", Several([CUBE, X]), {"equation": "...ij,jk->...ki"}),
    ("Cross", floats(2, 3), floats(3, 2).T.copy()),
    ("IdentityN", Several([X, LABELS])),
    *[("EnsureShape", X, {"shape": shape}) for shape in ([None, 5], None, [3, None], [4])],
    ("ShapeN", Several([X, CUBE]), {"out_type": tf.int64}),
    *[("Reshape", CUBE, shape) for shape in ([-1, 6], [4, 3, 2], [5, -1], [-1, -1], [0, -1])],
    ("Reshape", floats(0, 3), [-1, 3]),
    *[("ExpandDims", X, axis) for axis in (-4, -3, -1, 0, 2, 3, [-1], [0, 1])],
    *[("Squeeze", floats(1, 3, 1), {"axis": axes}) for axes in ([], [-1], [0, 0], [1], [3])],
    *[("Transpose", CUBE, order) for order in ([2, 0, 1], [0, 0, 1], [1, 0])],
    *[("BroadcastTo", X[:, :1], shape) for shape in ([2, 4, 3], [4, 0], [3, 3])],
    ("BroadcastArgs", [3, 1], [2, 1, 5]),
    ("BroadcastArgs", [3, 2], [5]),
    *[("BroadcastGradientArgs", *pair) for pair in (([3, 1], [2, 1, 5]), ([1, 3], [1, 3]), ([1, 3], [1, 1]))],
    *[("Pack", Several([X, X * 2]), {"axis": axis}) for axis in (0, -1, -2)],
    ("Pack", Several([X, X[:1]])),
    ("Unpack", CUBE, {"num": 3, "axis": -2}),
    ("Unpack", CUBE, {"num": 3}),
    ("Concat", 1, Several([X, X[:, :2]])),
    ("ConcatV2", Several([X, X[:0], X[:1]]), -2),
    ("ConcatV2", Several([X, X[:1, :2]]), 0),
    ("ConcatV2", Several([WORDS, WORDS]), 1),
    ("ConcatOffset", 1, Several([[2, 3], [2, 5], [2, 1]])),
    *[("Split", -1, CUBE, {"num_split": count}) for count in (1, 2, 3)],
    *[("SplitV", X, counts, 1, {"num_split": 3}) for counts in ([1, -1, 2], [0, 5, 0], [1, 1, 1], [4, 2, -1])],
    *[("Pad", X, amounts) for amounts in ([[1, 0], [2, 3]], [[0, -1], [0, 0]], [[1, 1]])],
    ("PadV2", ints(5, 2, 3), [[1, 0], [2, 3]], 7),
    *[("MirrorPad", X, [[n, 1], [0, 2]], {"mode": mode}) for mode in ("REFLECT", "SYMMETRIC") for n in (3, 4, 5)],
    *[("Tile", X, repeats) for repeats in ([2, 3], [0, 1], [2])],
    ("Reverse", CUBE, [True, False, True]),
    ("ReverseV2", CUBE, [0, -1]),
    *[("ReverseSequence", X, [0, 4, 2, 1, n], {"seq_dim": 0, "batch_dim": 1}) for n in (3, 5)],
    ("Roll", CUBE, [1, -5, 7], [0, 1, -1]),
    ("Roll", floats(0, 2), 1, 0),
    *[("Fill", shape, 1.5) for shape in ([2, 3], [2, -1])],
    *[("OneHot", np.int32([[0, 2], [-1, 3]]), 3, 2.0, -1.0, {"axis": axis}) for axis in (-1, 0, 1)],
    *[("Slice", X, *pair) for pair in (([1, 2], [2, -1]), ([4, 0], [0, 5]), ([1, 2], [4, 1]), ([-1, 0], [1, 1]))],
    ("StridedSlice", X, [1, 2**31 - 1], [2**31 - 1, -(2**31)], [1, -2]),
    ("StridedSliceGrad", [4, 5], [1, 4], [2, 0], [1, -2], floats(2), {"shrink_axis_mask": 1}),
    ("TensorStridedSliceUpdate", X, [0, 1], [0, 4], [2, 1], floats(2, 3), {"end_mask": 1}),
    *[("Gather", X, index) for index in (2, -1, 4, np.int32([[0, -1]]), np.int32([]))],
    ("GatherV2", WORDS, np.int32([1, 0, 1]), 1),
    *[("GatherNd", CUBE, ints(2, *shape)) for shape in ((3,), (5, 1), (2, 3, 2), (2, 0), (0, 2))],
    ("GatherNd", X, np.int32([[0, -1]])),
    ("ScatterNd", ints(2, 5, 2), floats(5, 4), [2, 3, 4]),
    ("ScatterNd", np.int32([[2]]), floats(1), [2]),
    *[(f"TensorScatter{how}", X, LABELS[:, None], X * -2) for how in ("Update", "Add", "Sub", "Max", "Min")],
    ("InplaceAdd", X, np.int32([3, 1]), floats(2, 5)),
    ("SparseToDense", np.int32([[0, 1], [2, 0]]), [3, 2], floats(2), 9.0),
    ("SparseToDense", np.int32([1, 3]), [5], True, False),
    *[("InvertPermutation", np.int32(order)) for order in ([2, 0, 1], [0, 0, 1], [0, 3, 1])],
    *[("Where", x) for x in (CUBE > 0, LABELS, X > 9)],
    *[("UnravelIndex", np.int32(index), [3, 4]) for index in ([0, 7, 11], 5, [12])],
    *[("DynamicPartition", CUBE, ints(3, 2, 3), {"num_partitions": count}) for count in (2, 4)],
    ("DynamicStitch", Several([np.int32([[2, 0]]), np.int32(1), np.int32([0])]), Several([X[None, :2], X[2], X[3:]])),
    *[("Range", *ends) for ends in ((1, 9, 3), (5, -1, -2), (2, 2, 1), (3, 1, 1), (0, 1, 0), (0.0, 1.0, -1.0))],
    *[("Range", *ends) for ends in ((0.0, 0.3, 0.1), (1.0, 1.3, 0.1), (0.1, 0.7, 0.2), (2.0, -1.0, -0.7))],
    *[("LinSpace", 1.0, -2.0, count) for count in (0, 1, 2, 7)],
    *[(f"Segment{how}", X, LABELS) for how in ("Sum", "Prod", "Max", "Min", "Mean")],
    *[(f"UnsortedSegment{how}", CUBE, ints(4, 2, 3) - 1, 5) for how in ("Sum", "Prod", "Max", "Min")],
    ("UnsortedSegmentSum", X, LABELS, 3),
    ("UnsortedSegmentMax", LABELS, LABELS, 5),
    *[(f"SparseSegment{how}", X, np.int32([3, 1, 1, 0]), LABELS) for how in ("Sum", "Mean", "SqrtN")],
    ("SparseSegmentMeanWithNumSegments", X, np.int32([3, 1, 1, 0]), LABELS, 6),
    *[("Bincount", LABELS, 3, weights) for weights in (np.int32([]), floats(4))],
    *[("DenseBincount", ints(5, 4, 5), 4, np.float32([]), {"binary_output": flag}) for flag in (False, True)],
    ("DenseBincount", ints(5, 4, 5), 4, X),
    ("HistogramFixedWidth", X, [-1.0, 1.5], 4),
    *[("TopKV2", ints(4, 3, 5), count) for count in (0, 3, 6)],
    *[("NthElement", X, 1, {"reverse": flag}) for flag in (False, True)],
    ("InTopKV2", np.float32([[1, 1, 0], [0, 2, 1], [NAN, 0, 1], [1, 2, 3]]), np.int32([1, 2, 2, 3]), 1),
    ("InTopK", X, LABELS, {"k": 2}),
    *[(op, np.sort(ints(9, 2, n)), ints(11, 2, 6) - 1) for op in ("LowerBound", "UpperBound") for n in (0, 1, 8, 13)],
    ("Unique", ints(4, 9)),
    ("UniqueWithCounts", WORDS.ravel()[[0, 1, 0]]),
    ("UniqueWithCountsV2", ints(2, 2, 7), [1]),
    ("ListDiff", ints(6, 9), LABELS),
    ("Diag", floats(2, 3)),
    ("DiagPart", floats(2, 3, 2, 3)),
    ("MatrixDiag", X),
    ("MatrixDiagPart", CUBE),
    ("MatrixSetDiag", CUBE, floats(2, 3)),
    ("MatrixDiagV2", CUBE, [-1, 1], -1, -1, 5.0),
    ("MatrixDiagV3", X, 2, -1, -1, 0.0),
    ("MatrixDiagV3", X, -1, -1, 7, 0.0),
    *[("MatrixBandPart", CUBE, *band) for band in ((0, -1), (-1, 0), (1, 2), (-1, -1))],
    *[("MatrixInverse", x, {"adjoint": True}) for x in (floats(2, 5, 5), floats(0, 0), np.float32([[1, 2], [2, 4]]))],
    ("MatrixSolve", np.float32([[0, 1], [2, 0]]), floats(2, 3)),
    *[("MatrixTriangularSolve", floats(3, 3), CUBE, {"lower": lower, "adjoint": lower}) for lower in (False, True)],
    ("L2Loss", X),
    *[("ToBool", x) for x in (X, X[:0], np.array(0))],
    (
        "StringFormat",
        Several([floats(2, 5, 2), LABELS, WORDS[:1, :1], 0.5]),
        {"template": "%s, %s%s: %s", "summarize": 2},
    ),
    ("MatrixDeterminant", floats(2, 3, 3)),
    *[("FakeQuantWithMinMaxArgs", X, {"min": low, "max": 1.3, "num_bits": 4}) for low in (-0.9, 0.2)],
    *[("FakeQuantWithMinMaxVars", X, *ends, {"narrow_range": True}) for ends in ((-1.1, 0.7), (0.0, 0.0))],
    ("FakeQuantWithMinMaxVarsPerChannel", CUBE, -abs(floats(4)), abs(X[0, :4])),
    ("QuantizeAndDequantizeV2", X, 0.0, 0.0, {"num_bits": 5}),
    ("QuantizeAndDequantizeV2", X, -0.7, 1.0, {"range_given": True, "narrow_range": True, "round_mode": "HALF_UP"}),
    ("QuantizeAndDequantizeV3", X, 0.0, 1.0, 4, {"signed_input": False}),
    ("QuantizeAndDequantizeV4", X, -abs(floats(4)), abs(floats(4)), {"axis": 0}),
    ("StringJoin", Several([WORDS, "-", WORDS]), {"separator": "/"}),
    *[("ReduceJoin", WORDS, axes, {"separator": ",", "keep_dims": True}) for axes in ([0, 1], [1, 0], -1)],
    *[(op, WORDS) for op in ("StringLower", "StringUpper", "StringStrip", "StringLength")],
    ("StringLower", WORDS, {"encoding": "utf-8"}),
    ("StringLength", WORDS, {"unit": "UTF8_CHAR"}),
    ("StaticRegexFullMatch", WORDS, {"pattern": r"\w\d?"}),
    *[("StringToNumber", np.array(texts, object)) for texts in (["1.5", "-2e3"], ["one"])],
    *[("AsString", x) for x in (X, LABELS, X > 0)],
    ("AsString", (X + 1j * X[::-1]).astype(np.complex64)),
    ("AsString", X, {"precision": 2, "scientific": True, "width": 12, "fill": "0"}),
    *[
        (op, [3, 5], {"dtype": dtype, "seed": 7, "seed2": 9})
        for op in ("RandomUniform", "RandomStandardNormal")
        for dtype in (tf.float32, tf.float64)
    ],
    ("RandomUniformInt", [7], -3, 11, {"seed": 1}),
    ("Multinomial", X[:1], 9, {"seed": 3}),
    *[("StatelessRandomUniform", [3, 3], [1, -2], {"dtype": dtype}) for dtype in (tf.half, tf.bfloat16, tf.float32)],
    ("StatelessRandomNormal", [7], np.int64([1, 2**40])),
    ("StatelessRandomUniformInt", [7], [1, 2], np.int64(-5), np.int64(2**50)),
    ("StatelessRandomGetKeyCounter", [1, 2]),
    ("StatelessRandomUniformV2", [9], np.uint64([5]), np.uint64([2**64 - 1, 3]), 3),
    ("StatelessRandomUniformFullIntV2", [5], np.uint64([5]), np.uint64([1, 3]), 1, {"dtype": tf.int32}),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_case(case):
    operands, attributes = (case[:-1], case[-1]) if isinstance(case[-1], dict) else (case, {})
    compare(*operands, **attributes)


@pytest.mark.parametrize("mode", ["MIN_COMBINED", "MIN_FIRST", "SCALED"])
@pytest.mark.parametrize("dtype", [tf.quint8, tf.qint8, tf.qint16])
def test_quantization(mode, dtype):
    compare("QuantizeV2", X, -1.1, 1.7, T=dtype, mode=mode, narrow_range=mode == "SCALED")
    compare("Dequantize", ints(127, 4, 5).astype(dtype.as_numpy_dtype), -1.1, 1.7, mode=mode)
    if mode != "MIN_FIRST":
        limits = -abs(floats(4)), abs(X[0, :4])
        compare("QuantizeV2", X, *limits, T=dtype, mode=mode, axis=0)
        compare("Dequantize", ints(127, 4, 5).astype(dtype.as_numpy_dtype), *limits, mode=mode, axis=0)


@given(array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5), st.data())
def test_strided_slice(shape, data):
    count = data.draw(st.integers(1, len(shape) + 1))

    def vector(items):
        return data.draw(st.lists(items, min_size=count, max_size=count))

    masks = {f"{name}_mask": data.draw(st.integers(0, 2**count - 1)) for name in ("begin", "end", "new_axis")}
    masks["ellipsis_mask"] = 1 << data.draw(st.integers(0, count)) >> 1
    masks["shrink_axis_mask"] = data.draw(st.integers(0, 2**count - 1)) & data.draw(st.integers(0, 2**count - 1))
    ends = [vector(st.integers(-6, 6)) for _ in range(2)]
    compare("StridedSlice", floats(*shape), *ends, vector(st.sampled_from([1, 1, 2, -1, -3])), **masks)


@given(array_shapes(max_dims=4, max_side=3), array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3), st.data())
def test_gather(shape, picked, data):
    axis = data.draw(st.integers(0, len(shape) - 1))
    batch = data.draw(st.integers(0, axis))
    indices = ints(shape[axis], *shape[:batch], *picked)
    compare("GatherV2", floats(*shape), indices, axis - len(shape) * data.draw(st.booleans()), batch_dims=batch)


@given(
    st.integers(1, 4),
    st.integers(1, 4),
    st.sampled_from(["LEFT", "RIGHT"]),
    st.sampled_from(["LEFT", "RIGHT"]),
    st.data(),
)
def test_bands(rows, columns, above, below, data):
    low = data.draw(st.integers(1 - rows, columns - 1))
    high = data.draw(st.integers(low, columns - 1))
    packed = floats(2, *[high - low + 1] * (high > low), min(rows + min(high, 0), columns - max(low, 0)))
    compare("MatrixDiagPartV3", floats(2, rows, columns), [low, high], 9.0, align=f"{above}_{below}")
    compare("MatrixSetDiagV3", floats(2, rows, columns), packed, [low, high], align=f"{above}_{below}")
    compare("MatrixDiagV3", packed, [low, high], rows, columns, 9.0, align=f"{above}_{below}")
