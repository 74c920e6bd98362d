"""The tree ensembles, on random trees with every kind of branch."""

import collections

import numpy as np
import pytest
from onnx import numpy_helper

from tests.classical.engines import (
    NUMBER_TYPES,
    batches,
    features,
    gives,
    matches_onnxruntime,
    node,
    oracle,
    refuses,
)
from tests.models import f32, i64

MODES = [f"BRANCH_{mode}" for mode in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]
AGGREGATES = ["AVERAGE", "SUM", "MIN", "MAX"]
NAN = float("nan")


def rows(dtype="float32"):
    """Halves, so that many lie on a split."""
    x = (features((60, 3)).round() / 2 if "float" in dtype else features((60, 3))).astype(dtype)
    if "float" in dtype:
        x.ravel()[::7], x.ravel()[1::19] = np.nan, np.inf
    return x


def forest(prefix, targets, lowest=-1.0, depths=(0, 1, 3, 4)):
    """Each leaf has a weight for each of the targets."""
    random, columns = np.random.default_rng(0), collections.defaultdict(list)

    def add(prefix, **cells):
        for name, cell in cells.items():
            columns[f"{prefix}_{name}"].append(cell)

    for tree, depth in enumerate(depths):
        for n in range(2 ** (depth + 1) - 1):
            is_leaf = n >= 2**depth - 1
            add("nodes", treeids=tree, nodeids=n, modes="LEAF" if is_leaf else MODES[(n + tree) % 6])
            add("nodes", featureids=int(random.integers(3)), values=int(random.integers(-2, 3)) / 2)
            add("nodes", truenodeids=0 if is_leaf else 2 * n + 1, falsenodeids=0 if is_leaf else 2 * n + 2)
            add("nodes", missing_value_tracks_true=int(random.integers(2)))
            for target in targets if is_leaf else ():
                add(
                    prefix,
                    treeids=tree,
                    nodeids=n,
                    ids=target,
                    weights=random.uniform(lowest, 1) / len(depths),
                )
    return dict(columns)


def ensemble(dtype):
    """TreeEnsemble's form of three trees of seven branches, each of another mode."""
    random, below = np.random.default_rng(0), np.array([1, 3, 5, 0, 2, 4, 6])
    is_leaf = np.tile(np.arange(7) >= 3, 3)
    trues = np.tile(below, 3) + np.repeat(np.arange(3), 7) * np.where(is_leaf, 8, 7)
    tensors = {
        "nodes_modes": np.uint8([(n + n // 7 * 3) % 7 for n in range(21)]),
        "nodes_splits": (random.integers(-2, 3, 21) / 2).astype(dtype),
        "membership_values": np.array([0, 1, 40, NAN, 2, NAN, 1, 0, NAN], dtype),
        "leaf_weights": random.normal(size=24).astype(dtype),
    }
    lists = {
        "tree_roots": [0, 7, 14],
        "nodes_featureids": random.integers(3, size=21),
        "nodes_missing_value_tracks_true": random.integers(2, size=21),
        "nodes_truenodeids": trues,
        "nodes_falsenodeids": trues + 1,
        "nodes_trueleafs": is_leaf,
        "nodes_falseleafs": is_leaf,
        "leaf_targetids": random.integers(2, size=24),
    }
    attributes = {name: numpy_helper.from_array(tensor) for name, tensor in tensors.items()}
    return attributes | {name: i64(items).tolist() for name, items in lists.items()} | {"n_targets": 2}


@pytest.mark.parametrize("version", [1, 3])
@pytest.mark.parametrize("aggregate", AGGREGATES)
@pytest.mark.parametrize(("width", "targets"), [(1, [0]), (3, [0, 2])])
def test_regressor(width, targets, aggregate, version):
    options = {"n_targets": width, "aggregate_function": aggregate, "base_values": [0.5, 0.0, -2.0][:width]}
    model = node(
        "TreeEnsembleRegressor", {"x": rows()}, version=version, **forest("target", targets), **options
    )
    matches_onnxruntime(model, *batches(rows())[:2])
    gives(model, {"x": rows()[1]}, *oracle(model).run(None, {"x": rows()[1:2]}))


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("dtype", NUMBER_TYPES)
def test_classifier(dtype, transform):
    options = {
        "classlabels_strings": list("cab"),
        "base_values": [0.1, 0.0, -0.1],
        "post_transform": transform,
    }
    model = node("TreeEnsembleClassifier", {"x": rows(dtype)}, "y z", **forest("class", range(3)), **options)
    matches_onnxruntime(model, *batches(rows(dtype))[:2])


@pytest.mark.parametrize(("target", "base"), [(0, {}), (0, {"base_values": [0.1]}), (1, {})])
@pytest.mark.parametrize(("lowest", "transform"), [(0.0, "NONE"), (-1.0, "NONE"), (-1.0, "LOGISTIC")])
def test_binary_classifier_with_one_score(lowest, transform, target, base):
    options = {"classlabels_int64s": [7, 3], "post_transform": transform, **base}
    model = node(
        "TreeEnsembleClassifier", {"x": rows()}, "y z", **forest("class", [target], lowest), **options
    )
    matches_onnxruntime(model, *batches(rows())[:2])


def stump(prefix, targets, weights, **others):
    """x[0] <= 0.5 leads to the first half of the weights."""
    half = len(weights) // 2
    nodes = {"treeids": [0] * 3, "nodeids": [0, 1, 2], "featureids": [0] * 3, "values": [0.5] * 3}
    nodes |= {"modes": ["BRANCH_LEQ", "LEAF", "LEAF"], "truenodeids": [1, 0, 0], "falsenodeids": [2, 0, 0]}
    leaves = {
        "treeids": [0] * 2 * half,
        "nodeids": [1] * half + [2] * half,
        "ids": targets,
        "weights": weights,
    }
    listed = {f"nodes_{name}": items for name, items in nodes.items()}
    return listed | {f"{prefix}_{name}": items for name, items in leaves.items()} | others


def test_a_boosted_classifier_whose_weights_are_all_positive():
    attributes = stump("class", [0, 0], [0.25, 3.0], classlabels_int64s=[0, 1], base_values=[-1.0])
    feeds, p = {"x": f32([[0], [1]])}, 1 / (1 + np.exp(f32([[0.75], [-2]])))
    model = node("TreeEnsembleClassifier", feeds, "y z", post_transform="LOGISTIC", **attributes)
    gives(model, feeds, i64([0, 1]), np.hstack([1 - p, p]))


def test_binary_classifier_with_two_scores():
    attributes = stump("class", [0, 1, 0, 1], [0.75, 0.25, 0.125, 0.875], classlabels_int64s=[7, 3])
    feeds = {"x": f32([[0], [1]])}
    model = node("TreeEnsembleClassifier", feeds, "y z", **attributes)
    gives(model, feeds, i64([7, 3]), f32([[0.75, 0.25], [0.125, 0.875]]))


def test_two_scores_have_a_base_value_each():
    """As CatBoost writes them. onnxruntime adds the second base value to the first score."""
    attributes = stump("class", [0, 1, 0, 1], [2.0, -2.0, -1.0, 1.0], classlabels_int64s=[0, 1])
    feeds = {"x": f32([[0], [1]])}
    model = node("TreeEnsembleClassifier", feeds, "y z", base_values=[-0.5, 0.5], **attributes)
    gives(model, feeds, i64([0, 1]), f32([[1.5, -1.5], [-1.5, 1.5]]))


@pytest.mark.parametrize("dtype", NUMBER_TYPES)
def test_a_regressor_of_each_type_transforms_its_single_score(dtype):
    feeds = {"x": np.array([[0], [1]], dtype)}
    attributes = stump("target", [0, 0], [0.0, float(np.log(3))], n_targets=1, post_transform="LOGISTIC")
    gives(node("TreeEnsembleRegressor", feeds, **attributes), feeds, f32([[0.5], [0.75]]))


def test_a_single_target_takes_one_weight_of_each_leaf():
    feeds = {"x": f32([[0], [1]])}
    attributes = stump("target", [0] * 4, [1.0, 10.0, 2.0, 20.0], n_targets=1)
    matches_onnxruntime(node("TreeEnsembleRegressor", feeds, **attributes), feeds)


def test_splits_in_double_precision():
    feeds, attributes = (
        {"x": np.array([[0.1], [0.1 + 1e-12]])},
        stump("target", [0, 0], [1.0, 2.0], n_targets=1),
    )
    del attributes["nodes_values"], attributes["target_weights"]
    tensors = {"nodes_values": [0.1] * 3, "target_weights": [1.0, 2.0], "base_values": [0.5]}
    attributes |= {f"{name}_as_tensor": numpy_helper.from_array(np.array(v)) for name, v in tensors.items()}
    gives(node("TreeEnsembleRegressor", feeds, **attributes), feeds, f32([[1.5], [2.5]]))


def whole_rows(dtype):
    """onnxruntime drops a feature's fraction before it looks for it in a set."""
    return np.floor(rows(dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("aggregate", range(4))
def test_tree_ensemble(dtype, aggregate):
    x = whole_rows(dtype)
    model = node("TreeEnsemble", {"x": x}, version=5, aggregate_function=aggregate, **ensemble(dtype))
    matches_onnxruntime(model, *batches(x)[:2])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2e-3), ("float32", 1e-5)])
def test_tree_ensemble_numbers_its_transforms_as_specified(dtype, tolerance):
    """onnxruntime exchanges softmax and logistic, and lacks float16."""
    feeds = {"x": whole_rows("float32")}
    (raw,) = oracle(node("TreeEnsemble", feeds, version=5, **ensemble("float32"))).run(None, feeds)
    powers, feeds = np.exp(raw), {"x": whole_rows(dtype)}
    shares = [each / each.sum(1, keepdims=True) for each in (powers, powers * (raw != 0))]
    for transform, expected in enumerate([raw, shares[0], powers / (1 + powers), shares[1]]):
        model = node("TreeEnsemble", feeds, version=5, post_transform=transform, **ensemble(dtype))
        gives(model, feeds, expected.astype(dtype), tolerance=tolerance)


def test_sets_hold_fractions_too():
    tensors = {
        "nodes_modes": np.uint8([6]),
        "nodes_splits": f32([NAN]),
        "membership_values": f32([0, -2.5, NAN]),
        "leaf_weights": f32([1, 2]),
    }
    numbers = {"featureids": 0, "truenodeids": 0, "falsenodeids": 1, "trueleafs": 1, "falseleafs": 1}
    attributes = {name: numpy_helper.from_array(tensor) for name, tensor in tensors.items()}
    attributes |= {f"nodes_{name}": [number] for name, number in numbers.items()}
    feeds = {"x": f32([[-0.0], [0.5], [-2.5], [-2], [NAN]])}
    model = node(
        "TreeEnsemble", feeds, version=5, n_targets=1, tree_roots=[0], leaf_targetids=[0, 0], **attributes
    )
    gives(model, feeds, f32([[1], [2], [1], [2], [2]]))


def test_more_rows_than_one_batch_holds():
    x = np.tile(rows(), (300, 1))
    matches_onnxruntime(
        node("TreeEnsembleRegressor", {"x": x}, n_targets=2, **forest("target", [0, 1])), {"x": x}
    )


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "form a cycle"),
        ({"nodes_truenodeids": [5, 0, 0]}, "tree 0 has no node 5"),
        ({"nodes_nodeids": [0, 1, 1]}, "the same number"),
        ({"nodes_featureids": [4, 0, 0]}, "has 1 features, but the trees read 5"),
        ({"nodes_featureids": [-1, 0, 0]}, "negative index"),
        ({"nodes_values": [0.5]}, "nodes_values has 1 elements, but nodes_treeids has 3"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "unknown .'BRANCH'"),
        ({"target_ids": [0, 1]}, "class or target 1, but has 1"),
    ],
)
def test_damaged_trees_are_refused(damage, complaint):
    feeds = {"x": f32([[0]])}
    attributes = stump("target", [0, 0], [1.0, 2.0], n_targets=1) | damage
    refuses(node("TreeEnsembleRegressor", feeds, version=1, **attributes), feeds, complaint)
