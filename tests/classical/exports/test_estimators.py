"""scikit-learn's classifiers and regressors as skl2onnx converts them, against it and onnxruntime."""

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn import (
    calibration,
    cluster,
    cross_decomposition,
    discriminant_analysis,
    ensemble,
    gaussian_process,
    linear_model,
    mixture,
    multiclass,
    multioutput,
    naive_bayes,
    neighbors,
    neural_network,
    svm,
    tree,
)
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.classical.engines import sessions
from tests.classical.exports.data import OPSETS, agrees, named, table

pytestmark = [pytest.mark.workload, pytest.mark.filterwarnings("ignore:::sklearn")]
LOGISTIC, TREE = linear_model.LogisticRegression(), tree.DecisionTreeClassifier(max_depth=3, random_state=0)
PAIR = [("linear", LOGISTIC), ("tree", TREE)]
BOOSTED = [
    ensemble.GradientBoostingClassifier(n_estimators=5),
    ensemble.HistGradientBoostingClassifier(max_iter=5),
]
CLASSIFIERS = [
    LOGISTIC,
    make_pipeline(StandardScaler(), LOGISTIC),
    TREE,
    ensemble.RandomForestClassifier(9),
    ensemble.ExtraTreesClassifier(9),
    *BOOSTED,
    *(svm.SVC(kernel=kernel, coef0=0.5, probability=True) for kernel in ("linear", "poly", "rbf", "sigmoid")),
    svm.NuSVC(probability=True),
]
COMPOSED_CLASSIFIERS = [
    calibration.CalibratedClassifierCV(svm.LinearSVC(), cv=2),
    discriminant_analysis.QuadraticDiscriminantAnalysis(),
    ensemble.AdaBoostClassifier(n_estimators=4),
    ensemble.BaggingClassifier(LOGISTIC, 3),
    ensemble.StackingClassifier(PAIR),
    ensemble.VotingClassifier(PAIR, voting="soft", flatten_transform=False),
    linear_model.SGDClassifier(loss="log_loss", alpha=0.1),
    multiclass.OneVsRestClassifier(LOGISTIC),
    naive_bayes.BernoulliNB(),
    naive_bayes.GaussianNB(),
    neighbors.KNeighborsClassifier(),
    neural_network.MLPClassifier(8, max_iter=30),
]
REGRESSORS = [
    linear_model.Ridge(),
    tree.DecisionTreeRegressor(),
    ensemble.RandomForestRegressor(10),
    ensemble.GradientBoostingRegressor(n_estimators=5),
    ensemble.HistGradientBoostingRegressor(max_iter=5),
    *(svm.SVR(kernel=kernel) for kernel in ("linear", "poly", "rbf", "sigmoid")),
    svm.LinearSVR(),
]
COMPOSED_REGRESSORS = [
    cross_decomposition.PLSRegression(),
    ensemble.AdaBoostRegressor(n_estimators=5),
    ensemble.BaggingRegressor(n_estimators=3),
    gaussian_process.GaussianProcessRegressor(alpha=0.1),
    linear_model.BayesianRidge(),
    linear_model.PoissonRegressor(),
    neighbors.KNeighborsRegressor(),
    neural_network.MLPRegressor(hidden_layer_sizes=8, max_iter=30),
]


def label(value):
    return "".join(str(value).split())[:60]


def converted(estimator, x, y=None, opsets=OPSETS, **options):
    seeds = {name: 0 for name in estimator.get_params() if name.endswith("random_state")}
    fitted = clone(estimator).set_params(**seeds).fit(x, y)
    return fitted, to_onnx(fitted, x[:1], target_opset=opsets, options=options or None)


def loads_in_onnxruntime(model, dtype):
    """It has no SVMRegressor for doubles, and refuses trees whose scores are declared as doubles."""
    names = [node.op_type for node in model.graph.node]
    return dtype != "float64" or not any(name.startswith(("Tree", "SVMRegressor")) for name in names)


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize("estimator", CLASSIFIERS, ids=label)
def test_classifiers(estimator, dtype, classes):
    x, y, test = table(dtype, classes)
    # ZipMap takes no doubles.
    fitted, model = converted(
        estimator, x, named(y) if dtype == "float32" else y * 3 + 1, zipmap=dtype != "float64"
    )
    expected = fitted.predict(test), fitted.predict_proba(test)
    agrees(model, {"X": test}, *expected, with_onnxruntime=loads_in_onnxruntime(model, dtype))
    assert [[len(result) for result in s.run(None, {"X": test[:0]})] for s in sessions(model)] == [[0, 0]] * 3


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("estimator", COMPOSED_CLASSIFIERS, ids=label)
def test_classifiers_of_standard_ops(estimator, classes):
    x, y, test = table(classes=classes)
    fitted, model = converted(estimator, x, named(y) if classes == 3 else y)
    agrees(model, {"X": test}, fitted.predict(test), fitted.predict_proba(test))


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize(
    "estimator", [LOGISTIC, svm.LinearSVC(), svm.SVC(), svm.NuSVC(), *BOOSTED], ids=label
)
def test_raw_scores(estimator, classes):
    x, y, test = table(classes=classes)
    fitted, model = converted(estimator, x, y, raw_scores=True)
    scores = fitted.decision_function(test)
    if classes == 2:
        scores = np.stack([-scores, scores], 1)
    agrees(model, {"X": test}, fitted.predict(test), scores)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize("estimator", REGRESSORS, ids=label)
def test_regressors(estimator, dtype):
    x, y, test = table(dtype)
    fitted, model = converted(estimator, x, y + 0.5)
    agrees(model, {"X": test}, fitted.predict(test), with_onnxruntime=loads_in_onnxruntime(model, dtype))


@pytest.mark.parametrize("estimator", COMPOSED_REGRESSORS, ids=label)
def test_regressors_of_standard_ops(estimator):
    x, y, test = table()
    fitted, model = converted(estimator, x, y + 0.5)
    agrees(model, {"X": test}, fitted.predict(test))


@pytest.mark.parametrize(
    "estimator", [*REGRESSORS[:3], multioutput.MultiOutputRegressor(svm.SVR())], ids=label
)
def test_several_targets(estimator):
    x, y, test = table()
    fitted, model = converted(estimator, x, np.stack([y, x[:, 0], -x[:, 1]], 1), {"": 15, "ai.onnx.ml": 1})
    agrees(model, {"X": test}, fitted.predict(test))


@pytest.mark.parametrize("classes", [2, 3])
def test_missing_values(classes):
    x, y, test = table(classes=classes, missing=True)
    fitted, model = converted(BOOSTED[1], x, y)
    agrees(model, {"X": test}, fitted.predict(test), fitted.predict_proba(test))


@pytest.mark.parametrize(
    ("estimator", "missing"),
    [
        (discriminant_analysis.LinearDiscriminantAnalysis(), False),
        (neighbors.KNeighborsClassifier(weights="distance"), False),
        (ensemble.RandomForestClassifier(9), True),
    ],
    ids=label,
)
def test_files_that_depart_from_their_estimator_give_what_they_say(estimator, missing):
    x, y, test = table(classes=2, missing=missing)
    agrees(converted(estimator, x, y)[1], {"X": test})


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("trees", [10, 30])
def test_a_tie_of_votes_goes_to_the_first_class(trees, classes):
    x, y, test = table(classes=classes)
    fitted, model = converted(
        ensemble.RandomForestClassifier(trees), x, np.random.default_rng(0).permutation(y)
    )
    shares = np.sort(fitted.predict_proba(test))
    assert (shares[:, -1] == shares[:, -2]).any()
    agrees(model, {"X": test}, fitted.predict(test), fitted.predict_proba(test), with_onnxruntime=False)


def test_a_forest_that_saw_one_class():
    x, y, test = table()
    fitted, model = converted(ensemble.RandomForestClassifier(3), x, np.full_like(y, 5))
    agrees(model, {"X": test}, fitted.predict(test), fitted.predict_proba(test), with_onnxruntime=False)


def test_paths_and_leaves():
    x, y, test = table()
    fitted, model = converted(TREE, x, y, decision_path=True, decision_leaf=True, zipmap=False)
    paths = ["".join(map(str, row)) for row in fitted.decision_path(test).toarray()]
    agrees(model, {"X": test}, fitted.predict(test), fitted.predict_proba(test), paths, fitted.apply(test))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_neighbours_through_cdist(dtype):
    x, y, test = table(dtype)
    fitted, model = converted(neighbors.KNeighborsRegressor(), x, y + 0.5, optim="cdist")
    assert "CDist" in [node.op_type for node in model.graph.node]
    agrees(model, {"X": test}, fitted.predict(test))


def test_radius_neighbours():
    """They read at index -1, which onnxruntime refuses."""
    x, y, test = table()
    fitted, model = converted(neighbors.RadiusNeighborsRegressor(4), x, y + 0.5)
    agrees(model, {"X": test}, fitted.predict(test), with_onnxruntime=False)


@pytest.mark.parametrize(
    ("estimator", "scores"),
    [
        (svm.OneClassSVM(), "decision_function"),
        (ensemble.IsolationForest(n_estimators=3), "decision_function"),
        (neighbors.LocalOutlierFactor(novelty=True), "decision_function"),
        (cluster.KMeans(3), "transform"),
        (mixture.GaussianMixture(2), "predict_proba"),
    ],
    ids=label,
)
def test_without_supervision(estimator, scores):
    x, _, test = table()
    fitted, model = converted(estimator, x)
    agrees(model, {"X": test}, fitted.predict(test), getattr(fitted, scores)(test))
