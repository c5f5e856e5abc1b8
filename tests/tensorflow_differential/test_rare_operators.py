"""The operators that today's high-level functions do not emit: old forms, optimisers' fusions, and raw updates."""

import io

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from support.tensorflow import assert_close
from tensorflow.python.framework import op_def_library, op_def_registry

import convflow as cf

raw, v1 = tf.raw_ops, tf.compat.v1


def noise(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


def built(function, arrays, producer):
    """The graph, its feeds, and the label of each result. Withdrawn operators need a graph of an old `producer`."""
    with tf.Graph().as_default() as graph:
        if producer:
            tf.import_graph_def(v1.GraphDef(versions={"producer": producer}))
        feeds = {v1.placeholder(tf.constant(x).dtype, np.shape(x)).name: x for x in arrays}
        found = function(*map(graph.get_tensor_by_name, feeds))
        labels = {tf.identity(x).name: label for label in found for x in tf.nest.flatten(found[label])}
        tf.group(v1.global_variables_initializer(), v1.tables_initializer(), name="start")
    return graph, feeds, labels


def compare(function, *arrays, producer=None, reference=None):
    """The function gives a dict of results. Where TensorFlow has no kernel for a CPU, it runs `reference` instead."""
    graph, feeds, labels = built(reference or function, arrays, producer)
    config = v1.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with v1.Session(graph=graph, config=config) as session:
        session.run("start")
        expected = session.run(list(labels), feeds)
    graph, feeds, labels = built(function, arrays, producer)
    model = cf.load(graph.as_graph_def().SerializeToString())
    results, wrong = cf.compile(model, inputs=list(feeds), outputs=list(labels)).run(feeds), []
    for (name, label), wanted in zip(labels.items(), expected, strict=True):
        try:
            assert_close(results[name], np.asarray(wanted), 1e-5)
        except AssertionError:
            wrong.append(label)
    assert not wrong


def hidden(op, **arguments):
    """An operator that has no function in Python to fill in its defaults."""
    definition = op_def_registry.get(op)
    inferred = {argument.number_attr for argument in definition.input_arg}
    defaults = {x.name: None for x in definition.attr if x.HasField("default_value") and x.name not in inferred}
    return op_def_library.apply_op(op, "hidden", **defaults | arguments)


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


PIXELS = np.random.default_rng(0).integers(0, 256, (3, 21, 27, 4), np.uint8)


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_bmp(mode):
    def layers(file):
        counts = [0, 3, 4]
        return {f"{count} channels": raw.DecodeBmp(contents=file, channels=count) for count in counts} | {
            "any": raw.DecodeImage(contents=file)
        }

    image = Image.fromarray(PIXELS[0]).convert(mode)
    compare(layers, encoded(image, "BMP"))


@pytest.mark.parametrize("form", ["still", "moving", "partial", "transparent", "cleared"])
def test_gif(form):
    def layers(file):
        found = {"frames": raw.DecodeGif(contents=file), "any": raw.DecodeImage(contents=file)}
        found["first"] = raw.DecodeImage(contents=file, expand_animations=False, dtype=tf.float32)
        return found | ({"as a PNG": raw.DecodePng(contents=file)} if form == "still" else {})

    pixels = PIXELS // 128 * 255
    if form == "partial":
        pixels[1:, :9] = pixels[0, :9]
    first, *rest = (Image.fromarray(x if form in ("transparent", "cleared") else x[..., :3]) for x in pixels)
    options = {"save_all": True, "append_images": rest, "disposal": 2 if form == "cleared" else 1}
    compare(layers, encoded(first, "GIF", **({} if form == "still" else options)))


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:0"])
def test_jpeg(subsampling):
    def layers(file):
        exact = {"contents": file, "dct_method": "INTEGER_ACCURATE"}
        found = {f"ratio {ratio}": raw.DecodeJpeg(**exact, ratio=ratio) for ratio in (1, 2, 4, 8)}
        # TensorFlow decodes only the blocks that a window touches, so this one ends away from a block's edge.
        for window in ([0, 0, 21, 27], [3, 5, 9, 8], [16, 17, 5, 10]):
            found[f"{window}"] = [raw.DecodeAndCropJpeg(**exact, crop_window=window, channels=n) for n in (0, 1)]
        return found | {"half": raw.DecodeAndCropJpeg(**exact, crop_window=[1, 2, 6, 7], ratio=2)}

    compare(layers, encoded(Image.fromarray(PIXELS[0, ..., :3]), "JPEG", subsampling=subsampling))


def test_old_layers():
    def layers(x):
        moments = {"m": noise(4), "v": noise(4) ** 2, "beta": -noise(4), "gamma": noise(4) / 2}
        statistics = {"scale": noise(4), "offset": -noise(4), "mean": noise(4) / 2, "variance": noise(4) ** 2}
        found, ends = {}, [[1, 1], [0, 2]]
        for flag in (False, True):
            found[f"global norm {flag}"] = raw.BatchNormWithGlobalNormalization(
                t=x, **moments, variance_epsilon=0.01, scale_after_normalization=flag
            )
            found[f"norm {flag}"] = raw.FusedBatchNorm(x=x, **statistics, is_training=flag)[:3]
            found[f"norm V2 {flag}"] = raw.FusedBatchNormV2(x=x, **statistics, is_training=flag)[:3]
        for padding in ("SAME", "VALID"):
            window = {"ksizes": [1, 2, 3, 2, 1], "strides": [1, 1, 2, 3, 1], "padding": padding}
            found[f"volumes {padding}"] = raw.ExtractVolumePatches(input=x[None], **window)
        dealt = raw.SpaceToBatch(input=x, paddings=ends, block_size=2)
        return found | {
            "blocks": [dealt, raw.BatchToSpace(input=dealt, crops=ends[::-1], block_size=2)],
            "pool": raw.MaxPoolV2(input=x, ksize=[1, 2, 3, 1], strides=[1, 2, 1, 1], padding="SAME"),
            "bias": raw.BiasAddV1(value=x, bias=noise(4)),
            "transposed": raw.Conv3DBackpropInput(
                input=tf.zeros([1, 2, 12, 8, 3]),
                filter=noise(2, 3, 2, 3, 4),
                out_backprop=x[None],
                strides=[1, 1, 2, 1, 1],
                padding="SAME",
            ),
            "resized": raw.FusedResizeAndPadConv2D(
                input=x[:1],
                size=[9, 13],
                paddings=[[0, 0], *ends, [0, 0]],
                filter=noise(3, 2, 4, 2),
                mode="SYMMETRIC",
                strides=[1] * 4,
                padding="VALID",
            ),
        }

    compare(layers, noise(2, 6, 8, 4), producer=8)


def test_fourier_transforms():
    def layers(z, prefix="Batch"):
        names = [kind + rank for kind in ("FFT", "IFFT") for rank in ("", "2D", "3D")]
        return {name: [getattr(raw, first + name)(input=z) for first in ("", prefix)] for name in names}

    z = (noise(3, 4, 5) + 1j * noise(5, 4, 3).T).astype(np.complex64)
    compare(layers, z, producer=14, reference=lambda z: layers(z, ""))


def test_operators_of_other_devices():
    window, volume = {"strides": [1, 2, 2, 1], "padding": "SAME"}, {"strides": [1, 1, 2, 1, 1], "padding": "SAME"}
    steps = {"args": [noise(4)], "fused_ops": ["BiasAdd", "Relu"]}
    norm = {"scale": noise(4), "offset": -noise(4), "mean": noise(4) / 2, "variance": noise(4) ** 2}
    w, cube, segments = noise(3, 3, 4, 1), noise(2, 3, 2, 4, 4), {"segment_ids": [0, 2], "num_segments": 4}
    kinds = ("Sum", "Prod", "Max", "Min")

    def layers(x):
        added = {"side_input": [x], "activation_mode": "Relu", "is_training": False}
        return {
            "depthwise": hidden("_FusedDepthwiseConv2dNative", input=x, filter=w, **window, **steps),
            "3-D": hidden("_FusedConv3D", input=x[None], filter=cube, **volume, **steps),
            "norm": hidden("_FusedBatchNormEx", x=x, **norm, **added)[0],
            "einsum": hidden("XlaEinsum", a=x[0], b=x[1], equation="abc,dbc->ad"),
            "segments": [getattr(raw, f"Segment{kind}V2")(data=x, **segments) for kind in kinds],
        }

    def reference(x):
        return {
            "depthwise": tf.nn.relu(raw.DepthwiseConv2dNative(input=x, filter=w, **window) + noise(4)),
            "3-D": tf.nn.relu(raw.Conv3D(input=x[None], filter=cube, **volume) + noise(4)),
            "norm": tf.nn.relu(raw.FusedBatchNormV3(x=x, **norm, is_training=False)[0] + x),
            "einsum": tf.einsum("abc,dbc->ad", x[0], x[1]),
            "segments": [getattr(raw, f"UnsortedSegment{kind}")(data=x, **segments) for kind in kinds],
        }

    compare(layers, noise(2, 6, 8, 4), reference=reference)


def test_fused_layers():
    def layers(x):
        window, found = {"strides": [1, 2, 1, 1], "padding": "SAME"}, {}
        norm = [noise(4), -noise(4), noise(4) / 2, noise(4) ** 2]

        def conv(steps, arguments):
            given = {"args": arguments, "host_args": [], "num_args": len(arguments), "fused_ops": steps}
            return hidden("_FusedConv2D", input=x, filter=noise(3, 3, 4, 4), **given, **window, leakyrelu_alpha=0.3)

        for step in ("Relu", "Relu6", "Elu", "LeakyRelu"):
            found[f"conv {step}"] = conv(["BiasAdd", step], [tf.constant(noise(4))])
            given = {"args": [noise(5)], "fused_ops": ["BiasAdd", step], "transpose_b": True}
            found[f"product {step}"] = hidden("_FusedMatMul", a=x[0, 0], b=noise(5, 4), **given)
        return found | {"norm": conv(["FusedBatchNorm", "Relu"], [*map(tf.constant, norm)])}

    compare(layers, noise(2, 6, 8, 4))


def test_other_forms():
    def layers(x, labels):
        found = {name: getattr(raw, name)(input=x) for name in ("Copy", "CopyHost", "GuaranteeConst")}
        found |= {name: getattr(raw, name)(input=x, tensor_name="x:0") for name in ("DebugIdentity", "DebugIdentityV3")}
        for how in ("Sum", "SqrtN"):
            function = getattr(raw, f"SparseSegment{how}WithNumSegments")
            found[f"sparse {how}"] = function(data=x, indices=[3, 1, 1, 0], segment_ids=labels, num_segments=6)
        for how in ("Update", "Sub"):
            found[f"in place {how}"] = getattr(raw, f"Inplace{how}")(x=raw.DeepCopy(x=x), i=[3, -3], v=noise(2, 5))
        return found | {
            "debug": [raw.DebugIdentityV2(input=x), raw.DebugGradientIdentity(input=x)],
            "checked": raw.CheckNumericsV2(tensor=x, message=""),
            "printed": raw.Print(input=x, data=[labels], first_n=0),
            "accumulated": raw.AccumulateNV2(inputs=[x, x * 2], shape=x.shape),
            "conjugate": raw.ConjugateTranspose(x=tf.complex(x, x * x), perm=[1, 0]),
            "band": raw.MatrixDiagPartV2(input=x, k=[-2, 2], padding_value=7.0),
            "new band": raw.MatrixSetDiagV2(input=x, diagonal=noise(5, 4), k=[-2, 2]),
            "stitched": raw.ParallelDynamicStitch(indices=[[2, 0], [1, 3]], data=[x[:2], x[2:]]),
            "scattered": raw.ScatterNdNonAliasingAdd(input=x * 1, indices=labels[:, None], updates=-2 * x),
            "product": raw.SparseMatMul(a=x, b=tf.cast(x, tf.bfloat16), transpose_a=True),
            "unique": raw.UniqueV2(x=labels, axis=np.int32([])),
        }

    compare(layers, noise(4, 5), np.int32([0, 0, 2, 3]))


def test_stateless_numbers():
    def layers(seed):
        key, counter, algorithm = raw.StatelessRandomGetKeyCounterAlg(seed=seed)
        state = {"shape": [3, 5], "key": key, "counter": counter, "alg": algorithm}
        return {
            "state": [key, counter, algorithm, raw.StatelessRandomGetAlg()],
            "normal": raw.StatelessRandomNormalV2(**state),
            "integers": raw.StatelessRandomUniformIntV2(**state, minval=-3, maxval=90),
            "bits": raw.StatelessRandomUniformFullInt(shape=[7], seed=seed),
            "categories": raw.StatelessMultinomial(logits=noise(1, 5), num_samples=9, seed=seed),
            # These draw other numbers than TensorFlow's, with the same properties.
            "shuffled": tf.sort(raw.StatelessShuffle(value=tf.range(9), key=key, counter=counter, alg=algorithm)),
            "truncated": [
                [tf.reduce_max(abs(x)) <= 2, tf.round(10 * tf.math.reduce_std(x))]
                for x in (
                    raw.StatelessTruncatedNormal(shape=[9000], seed=seed),
                    raw.StatelessTruncatedNormalV2(**state | {"shape": [9000]}),
                )
            ],
        }

    compare(layers, np.int32([3, 4]))


@pytest.mark.parametrize("prefix", ["", "Resource"])
def test_updates_of_variables(prefix):
    def layers(updates):
        found, rows = {}, np.int32([3, 0, 1])
        steps = ["Update", "Add", "Sub", "Min", "Max"]
        for name in [*steps, "Mul", "Div", *(f"Nd{step}" for step in steps)]:
            variable = v1.Variable(noise(4, 5), use_resource=bool(prefix))
            target = {"resource" if prefix and "Nd" not in name else "ref": variable.handle if prefix else variable}
            indices = rows[:, None] if "Nd" in name else rows
            done = getattr(raw, f"{prefix}Scatter{name}")(**target, indices=indices, updates=updates)
            with tf.control_dependencies([done]):
                found[name] = variable.read_value() if prefix else done
        variable = v1.Variable(noise(4, 5), use_resource=bool(prefix))
        if not prefix:
            return found | {"initialised": raw.IsVariableInitialized(ref=variable)}
        with tf.control_dependencies([raw.AssignAddVariableOp(resource=variable.handle, value=noise(4, 5))]):
            found["gathered"] = raw.ResourceGatherNd(resource=variable.handle, indices=[[1, 2]], dtype=tf.float32)
        return found | {"shape": raw.VariableShape(input=variable.handle)}

    compare(layers, noise(3, 5))


def test_old_tables():
    def layers(wanted):
        table = raw.HashTable(key_dtype=tf.int64, value_dtype=tf.float32)
        filled = raw.InitializeTable(table_handle=table, keys=np.int64([7, 2, 5]), values=noise(3))
        v1.add_to_collection(v1.GraphKeys.TABLE_INITIALIZERS, filled)
        found = raw.LookupTableFind(table_handle=table, keys=wanted, default_value=-1.0)
        return {"found": found, "size": raw.LookupTableSize(table_handle=table)}

    compare(layers, np.int64([[5, 3], [7, 7]]))


@pytest.mark.parametrize("version", ["V2", "V3"])
def test_tensor_arrays(version):
    def layers(x):
        def call(name, **arguments):
            return getattr(raw, f"TensorArray{name}{version}")(**arguments)

        def new():
            made = call("", size=3, dtype=tf.float32, clear_after_read=False)
            return {"handle": made, "flow_in": 0.0} if version == "V2" else {"handle": made[0], "flow_in": made[1]}

        rows, pieces = new(), new()
        rows["flow_in"] = call("Scatter", **rows, indices=[2, 0], value=x[:2])
        rows["flow_in"] = call("Write", **rows, index=1, value=x[3])
        pieces["flow_in"] = call("Split", **pieces, value=x, lengths=np.int64([1, 0, 3]))
        found = {
            "read": call("Read", **rows, index=2, dtype=tf.float32),
            "gathered": call("Gather", **rows, indices=[1, 2], dtype=tf.float32),
            "joined": call("Concat", **pieces, dtype=tf.float32),
            "size": call("Size", **rows),
        }
        with tf.control_dependencies(tf.nest.flatten(found)):
            closed = call("Close", handle=rows["handle"])
        with tf.control_dependencies([closed]):
            return found | {"closed": x + 1}

    compare(layers, noise(4, 5), producer=15)


def test_tensor_lists():
    def layers(x):
        kind = {"element_dtype": tf.float32}
        rows = raw.TensorListScatter(tensor=x[:2], indices=[2, 0], element_shape=[5])
        longer = raw.TensorListScatterV2(tensor=x[:2], indices=[2, 0], element_shape=[5], num_elements=5)
        more = raw.TensorListScatterIntoExistingList(input_handle=rows, tensor=x[2:], indices=[3, 0])
        pieces = raw.TensorListSplit(tensor=x, element_shape=[-1, 5], lengths=np.int64([1, 0, 3]))
        resized = [raw.TensorListResize(input_handle=more, size=size) for size in (2, 7)]
        lists = {"rows": rows, "longer": longer, "more": more, "cut": resized[0], "grown": resized[1]}
        return {name: raw.TensorListStack(input_handle=lists[name], element_shape=[5], **kind) for name in lists} | {
            "gathered": raw.TensorListGather(input_handle=more, indices=[3, 1], element_shape=[5], **kind),
            "joined": raw.TensorListConcat(input_handle=pieces, **kind),
            "joined V2": raw.TensorListConcatV2(
                input_handle=pieces, element_shape=[-1, 5], leading_dims=np.int64([]), **kind
            ),
            "shapes": [raw.TensorListElementShape(input_handle=x, shape_type=tf.int32) for x in (rows, pieces)],
        }

    compare(layers, noise(4, 5))
