"""The manual's recipes for adding an operator and a rewrite work, and no primitive lacks one of its rules."""

import ast
import importlib
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT
from support.models import assert_same, model, node, normal, run, session
from support.primitives import arity, build_region
from support.tensorflow import GraphDef

import convflow as cf
import convflow.ops
from convflow.api.program.options import check_options
from convflow.autodiff.backward import BackwardPass
from convflow.autodiff.views import VIEW_GRADIENTS
from convflow.backends.llvm.elementwise import EMITTERS
from convflow.compiler.lowering.rules import lowering_rules
from convflow.compiler.reference import interpret
from convflow.compiler.rewrites.rebuild import rebuild
from convflow.compiler.rewrites.rules import RULES
from convflow.compiler.scheduling import scheduler
from convflow.exporters.onnx.primitives import write_primitive
from convflow.exporters.onnx.regions import model_of
from convflow.importers.onnx import registry as onnx_registry
from convflow.importers.tensorflow import registry as tensorflow_registry
from convflow.importers.tensorflow.operators import special
from convflow.ir.graph import Region, TensorInfo
from convflow.ops.core.base import Primitive
from convflow.ops.core.builder import current
from convflow.ops.primitives import elementwise as ew
from convflow.ops.primitives.lowered import Dense, Gemm, WeightGradientGemm

MANUAL = ROOT / "docs" / "extending.md"

# What a primitive does without, and why.
MADE_BY_LOWERING = ("gradient", "reaches", "ONNX")  # those three see a graph before it is lowered
EXCUSED = {
    "Iota": ("gradient",),  # it has no operands
    "ArgSort": ("gradient",),  # it yields integers
    "Suppress": ("gradient",),  # likewise
    "Scatter": ("reaches",),  # any update may land anywhere
    "Paired": ("gradient", "reaches", "ONNX"),  # only its parts are used; a complex tensor that is stored is refused
}
BASES = {"View", "_ToShape", "Indexing", "Gemm", "WeightGradientGemm"}
CONVERSIONS = ("cast", "bitcast", "where")  # they mix types, so each back end treats them apart


def subclasses(kind):
    return [each for child in kind.__subclasses__() for each in (child, *subclasses(child))]


def has_code(kind):
    """The scheduler has a case for it, or lowering replaces it."""
    tree = ast.parse(inspect.getsource(scheduler))
    cases = {ast.unparse(part.cls) for part in ast.walk(tree) if isinstance(part, ast.MatchClass)}
    return any(base.__name__ in cases for base in kind.__mro__) or kind in lowering_rules(
        check_options().backend, Region(), may_branch=True
    )


def lacks_of_class(kind):
    methods = ("infer", "reference", "gradient", "reaches")
    lacks = {name: f"its method `{name}`" for name in methods if getattr(kind, name) is getattr(Primitive, name)}
    if kind in VIEW_GRADIENTS:
        del lacks["gradient"]
    if not has_code(kind):
        lacks["code"] = "a case in compiler/scheduling/scheduler.py, or a rule in compiler/lowering/rules.py"
    if write_primitive.dispatch(kind) is write_primitive.dispatch(object):
        lacks["ONNX"] = "a rule in exporters/onnx/primitives.py"
    is_lowered = issubclass(kind, Dense | Gemm | WeightGradientGemm)
    excused = MADE_BY_LOWERING if is_lowered else EXCUSED.get(kind.__name__, ())
    return [f"{kind.__name__} needs {text}" for key, text in lacks.items() if key not in excused]


def can_be_saved(function):
    x = np.ones(2, np.float32 if "f" in function.kinds else np.int32)
    region = build_region(lambda x: function(*[x] * arity(function)), x, symbolic=False, rules={})
    try:
        model_of(region, [TensorInfo("x", x.dtype, x.shape)], ["y"], {})
    except cf.UnsupportedError:
        return False
    return True


def lacks_of_function(function):
    needs_derivatives = "f" in function.kinds and function.result is None
    has = {
        "a derivative for each operand": len(function.derivatives) == arity(function) * needs_derivatives,
        "code in backends/llvm/elementwise.py": function.name in EMITTERS,
        "a rule in exporters/onnx/functions.py": can_be_saved(function),
    }
    return [f"{function.name} needs {text}" for text, found in has.items() if not found]


def test_every_primitive_is_complete():
    for module in pkgutil.walk_packages(convflow.ops.__path__, "convflow.ops."):
        importlib.import_module(module.name)
    kinds = [kind for kind in subclasses(Primitive) if kind.__module__.startswith("convflow.")]
    lacks = [line for kind in kinds if kind.__name__ not in BASES for line in lacks_of_class(kind)]
    lacks += [
        line for name in ew.FUNCTIONS if name not in CONVERSIONS for line in lacks_of_function(ew.FUNCTIONS[name])
    ]
    assert not lacks, "\n".join(lacks)


def test_a_bare_primitive_is_told_all_that_it_lacks(monkeypatch):
    class Bare(Primitive):
        pass

    monkeypatch.setitem(ew.FUNCTIONS, "cbrt", ew.ElementwiseFunction("cbrt", "f", np.cbrt, ()))
    of_function, of_class = lacks_of_function(ew.FUNCTIONS["cbrt"]), lacks_of_class(Bare)
    assert (len(of_function), len(of_class)) == (3, 6)
    for path in re.findall(r"[\w/]+\.py", " ".join([*of_function, *of_class])):
        assert (Path(cf.__file__).parent / path).exists()


def value_and_gradients(function, *arrays):
    """On the references, so nothing compiles."""

    def build(*operands):
        current().differentiates = True
        with current().recording() as nodes:
            result = function(*operands)
        sweep = BackwardPass({}, set(operands))
        sweep.activate(nodes)
        sweep.add(result, ew.full(result.shape, 1, result.dtype))
        sweep.run(nodes)
        return [*map(sweep.total, operands)]

    gradients = interpret(rebuild(build_region(build, *arrays, symbolic=False), {}), arrays)
    return interpret(build_region(function, *arrays, symbolic=False), arrays)[0], gradients


@pytest.mark.parametrize(
    "name", [name for name, f in ew.FUNCTIONS.items() if f.derivatives and name not in CONVERSIONS]
)
def test_each_derivative_is_the_slope_of_its_reference(name):
    function, step = ew.FUNCTIONS[name], 1e-6
    operands = [np.array([0.3, 0.8, 1.7, -0.4]), np.array([0.7, 0.35, 2.0, 3.0])][: arity(function)]
    for index, gradient in enumerate(value_and_gradients(function, *operands)[1]):
        with np.errstate(all="ignore"):
            low, high = (
                function.reference(*(x + shift * (other == index) for other, x in enumerate(operands)))
                for shift in (-step, step)
            )
        defined = np.isfinite(high - low)
        assert defined.any()
        np.testing.assert_allclose(gradient[defined], (high - low)[defined] / (2 * step), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    ("ours", "theirs", "points"),
    [
        (special.lgamma, torch.lgamma, [1, 2, 0.5, -1.5, 30]),
        (special.erfinv, torch.erfinv, [0, 1e-9, -0.5, 0.999]),
        (special.normal_quantile, torch.special.ndtri, [0.5, 0.1, 1e-9]),
        (special.erfc, torch.erfc, [0, -1, 2.5, 9]),
    ],
)
@pytest.mark.slow
def test_special_functions_have_their_slopes_where_their_series_have_kinks(ours, theirs, points):
    x = torch.tensor(points, dtype=torch.float64, requires_grad=True)
    theirs(x).sum().backward()
    np.testing.assert_allclose(value_and_gradients(ours, x.detach().numpy())[1][0], x.grad, rtol=1e-10)


@pytest.fixture
def recipes(monkeypatch):
    """The names that the manual's examples define, with their operators and rewrites in copies of the registries."""
    for name in ("onnx", "tensorflow"):
        importlib.import_module(f"convflow.importers.{name}.operators")
    for registry, key in ((onnx_registry, ("ai.onnx.ml", "Scaler")), (tensorflow_registry, "L2Loss")):
        monkeypatch.setattr(registry, "TRANSLATIONS", {k: v for k, v in registry.TRANSLATIONS.items() if k != key})
    monkeypatch.setitem(RULES, ew.Elementwise, [*RULES[ew.Elementwise]])
    names = {}
    for block in re.findall(r"```python\n(.*?)^ *```", MANUAL.read_text(), re.DOTALL | re.MULTILINE):
        exec(textwrap.dedent(block), names)
    return names


@pytest.mark.parametrize("name", re.findall(r"def (test_\w+)", MANUAL.read_text()))
def test_the_tests_that_the_recipes_show(recipes, name):
    recipes[name]()


def test_the_rewrite_recipe_is_what_cancels_negations(recipes):
    RULES[ew.Elementwise].remove(recipes["cancel_negations"])
    with pytest.raises(AssertionError):
        recipes["test_negations_cancel"]()


@pytest.mark.slow
def test_the_onnx_recipe_runs_streams_and_differentiates(recipes):
    x = normal(7, 2)
    scaler = node("Scaler", "x", domain="ai.onnx.ml", offset=[1.0, 2], scale=[3.0, 4])
    data = model([scaler], {"x": x}, open_axes=[0])
    (expected,), graph = session(data).run(None, {"x": x}), cf.load(data)
    assert_same(run(cf.compile(graph), {"x": x})[0], expected)
    stream = cf.stream(graph, {"x": 0})
    assert_same(np.concatenate([stream.push({"x": piece})["y"] for piece in (x[:3], x[3:])]), expected)
    (gradient,) = value_and_gradients(lambda x: recipes["scaler"](x, offset=[1, 2], scale=[3, 4]), x)[1]
    assert_same(gradient, np.tile(np.float32([3, 4]), (7, 1)))


def test_the_tensorflow_recipe(recipes):
    graph, x = GraphDef(), normal(3, 4)
    loss = graph.add("L2Loss", graph.placeholder("x", shape=[3, 4]))
    np.testing.assert_allclose(graph.run([loss], {"x": x})[0], np.sum(x * x) / 2, rtol=1e-6)


def test_the_recipe_for_a_derivative(recipes):
    p = torch.tensor([0.1, 0.5, 0.99], dtype=torch.float64, requires_grad=True)
    torch.logit(p).sum().backward()
    value, (gradient,) = value_and_gradients(recipes["logit"], p.detach().numpy())
    np.testing.assert_allclose([value, gradient], [torch.logit(p).detach(), p.grad], atol=1e-12)
