"""Linear models and support vector machines, with each post_transform."""

import math
from statistics import NormalDist

import numpy as np
import pytest

from tests.classical.engines import (
    NUMBER_TYPES,
    batches,
    features,
    floats,
    gives,
    matches_onnxruntime,
    node,
    refuses,
)
from tests.models import f32, i64

TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]
KERNELS = ["LINEAR", "POLY", "RBF", "SIGMOID"]
X = features((20, 3))


def labels(count, as_strings=False):
    return (
        {"classlabels_strings": list("dbca")[:count]}
        if as_strings
        else {"classlabels_ints": [7, 3, 9, 0][:count]}
    )


def machine(classes, kernel, has_probabilities):
    counts, pairs = [2, 1, 3, 2][:classes], math.comb(classes, 2)
    fitted = {"prob_a": [-abs(a) for a in floats(pairs, 4)], "prob_b": floats(pairs, 5)}
    return (fitted if has_probabilities else {}) | {
        "kernel_type": kernel,
        "kernel_params": [0.1, 0.5, 3.0],
        "vectors_per_class": counts,
        "support_vectors": floats(sum(counts) * 3),
        "coefficients": floats(sum(counts) * (classes - 1), 2),
        "rho": [0.1 * rho for rho in floats(pairs, 3)],
    }


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("classes", [2, 4])
def test_linear_classifier(classes, transform):
    weights = {"coefficients": floats(classes * 3), "intercepts": floats(classes, 2)}
    model = node(
        "LinearClassifier",
        {"x": X},
        "y z",
        post_transform=transform,
        **weights,
        **labels(classes, classes == 2),
    )
    matches_onnxruntime(model, *batches(X))


@pytest.mark.parametrize("dtype", NUMBER_TYPES)
def test_classifiers_take_each_type(dtype):
    x = X.astype(dtype)
    model = node("LinearClassifier", {"x": x}, "y z", coefficients=floats(3), intercepts=[0.3], **labels(2))
    matches_onnxruntime(model, *batches(x))
    matches_onnxruntime(
        node("SVMClassifier", {"x": x}, "y z", **machine(3, "RBF", True), **labels(3)), *batches(x)
    )


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_linear_regressor(transform):
    model = node("LinearRegressor", {"x": X}, targets=2, coefficients=floats(6), post_transform=transform)
    matches_onnxruntime(model, *batches(X), {"x": f32([[1, 0, 0]])})


@pytest.mark.parametrize("dtype", NUMBER_TYPES)
def test_regressors_take_each_type(dtype):
    feeds = {"x": np.array([[1, 2]], dtype)}
    gives(node("LinearRegressor", feeds, coefficients=[0.5, 0.25], intercepts=[0.125]), feeds, f32([[1.125]]))
    model = node(
        "SVMRegressor", feeds, n_supports=1, support_vectors=[0.5, 0.25], coefficients=[0.5], rho=[0.25]
    )
    gives(model, feeds, f32([[0.75]]))


def test_a_single_score_is_transformed_too():
    """onnxruntime leaves it as it is."""
    feeds, p = {"x": f32([[math.log(3)], [-math.log(4)]])}, f32([[0.75], [0.2]])
    options = {"coefficients": [1.0], "post_transform": "LOGISTIC"}
    gives(node("LinearRegressor", feeds, **options), feeds, p)
    gives(node("SVMRegressor", feeds, rho=[0.0], **options), feeds, p)
    gives(
        node("LinearClassifier", feeds, "y z", **options, **labels(2)),
        feeds,
        i64([3, 7]),
        np.hstack([1 - p, p]),
    )


def test_probit_inverts_the_normal_distribution():
    x = f32([[0, 1e-6, 0.3, 0.5, 0.975, 1, 1.5]]).T
    expected = f32([[-np.inf, *map(NormalDist().inv_cdf, x[1:5, 0].tolist()), np.inf, np.nan]]).T
    model = node("LinearRegressor", {"x": x}, coefficients=[1.0], post_transform="PROBIT")
    gives(model, {"x": x}, expected)
    matches_onnxruntime(model, {"x": x[1:5]}, tolerance=2e-3)  # it has a rough formula


def test_softmax_zero_skips_zeros():
    x = f32([[0, 1, 2], [-1, 0, 0], [0, 0, 0]])
    identity = np.eye(3).ravel().tolist()
    model = node("LinearRegressor", {"x": x}, targets=3, coefficients=identity, post_transform="SOFTMAX_ZERO")
    gives(model, {"x": x}, f32([[0, 1 / (1 + math.e), 1 / (1 + 1 / math.e)], [1, 0, 0], [1 / 3] * 3]))


@pytest.mark.parametrize("has_probabilities", [False, True])
@pytest.mark.parametrize("classes", [2, 3, 4])
@pytest.mark.parametrize("kernel", KERNELS)
def test_svm_classifier(kernel, classes, has_probabilities):
    attributes = machine(classes, kernel, has_probabilities) | labels(classes, kernel == "RBF")
    matches_onnxruntime(node("SVMClassifier", {"x": X}, "y z", **attributes), *batches(X))


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_svm_classifier_without_support_vectors(transform):
    attributes = {"coefficients": floats(9), "rho": [0.5], "kernel_params": [0.0, 0.0, 0.0], **labels(3)}
    matches_onnxruntime(
        node("SVMClassifier", {"x": X}, "y z", post_transform=transform, **attributes), *batches(X)
    )


@pytest.mark.parametrize("one_class", [0, 1])
@pytest.mark.parametrize("kernel", KERNELS)
def test_svm_regressor(kernel, one_class):
    attributes = machine(2, kernel, False)
    count = sum(attributes.pop("vectors_per_class"))
    matches_onnxruntime(
        node("SVMRegressor", {"x": X}, n_supports=count, one_class=one_class, **attributes), *batches(X)
    )


@pytest.mark.parametrize(
    ("op_type", "attributes", "complaint"),
    [
        ("LinearClassifier", {"coefficients": floats(6)}, "3 features, but there are 6 coefficients for 3"),
        (
            "LinearClassifier",
            {"coefficients": floats(9), "post_transform": "TANH"},
            "post_transform is 'TANH'",
        ),
        ("SVMClassifier", machine(3, "RBF", False) | {"rho": [1.0]}, "rho has 1 elements instead of 3"),
        (
            "SVMClassifier",
            machine(3, "RBF", False) | {"support_vectors": floats(12)},
            "the support vectors 2",
        ),
    ],
)
def test_mistakes_are_named(op_type, attributes, complaint):
    refuses(node(op_type, {"x": X}, "y z", **attributes, **labels(3)), {"x": X}, complaint)
