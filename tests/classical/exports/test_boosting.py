"""XGBoost and LightGBM as onnxmltools converts them, against those libraries and onnxruntime."""

import lightgbm
import numpy as np
import pytest
import xgboost
from onnxmltools import convert_lightgbm, convert_xgboost
from onnxmltools.convert.common.data_types import FloatTensorType, Int64TensorType

from tests.classical.exports.data import agrees, named, table

pytestmark = [pytest.mark.workload, pytest.mark.filterwarnings("ignore:::sklearn")]
XGBOOST = {"n_estimators": 8, "max_depth": 4, "n_jobs": 1}
LIGHTGBM = {"n_estimators": 8, "min_child_samples": 5, "n_jobs": 1, "verbose": -1}


def declared(x):
    return [("X", (FloatTensorType if x.dtype == np.float32 else Int64TensorType)([None, x.shape[1]]))]


def with_categories():
    """Also categories that the training did not see, and missing ones."""
    x, y, test = table()
    x[:, 0], test[:, 0] = y + 3 * (np.arange(len(x)) % 15), np.arange(len(test))
    test[::9, 0] = np.nan
    return x, y, test


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize(
    ("kind", "classes"),
    [(xgboost.XGBClassifier, 2), (xgboost.XGBClassifier, 4), (xgboost.XGBRFClassifier, 2)],
)
def test_xgboost_classifier(kind, classes, dtype):
    x, y, test = table(dtype, classes, missing=dtype == "float32")
    fitted = kind(**XGBOOST).fit(x, y)
    agrees(
        convert_xgboost(fitted, initial_types=declared(x)),
        {"X": test},
        fitted.predict(test),
        fitted.predict_proba(test),
    )


@pytest.mark.parametrize("objective", ["reg:squarederror", "count:poisson", "reg:gamma"])
def test_xgboost_regressor(objective):
    x, y, test = table(missing=True)
    fitted = xgboost.XGBRegressor(objective=objective, **XGBOOST).fit(x, y / 4 + 0.1)
    agrees(convert_xgboost(fitted, initial_types=declared(x)), {"X": test}, fitted.predict(test))


def test_xgboost_with_categorical_splits():
    x, y, test = with_categories()
    fitted = xgboost.XGBRegressor(enable_categorical=True, feature_types=["c", *"qqqqq"], **XGBOOST).fit(x, y)
    model = convert_xgboost(fitted, initial_types=declared(x))
    assert b"BRANCH_EQ" in model.SerializeToString()
    agrees(model, {"X": test}, fitted.predict(test))


def test_xgboost_whose_leaves_are_all_positive():
    x, y, test = table(classes=2)
    fitted = xgboost.XGBClassifier(
        base_score=0.05, learning_rate=0.4, n_estimators=1, max_depth=1, n_jobs=1
    ).fit(x, y)
    assert fitted.get_booster().trees_to_dataframe().query("Feature == 'Leaf'").Gain.min() > 0
    model = convert_xgboost(fitted, initial_types=declared(x))
    agrees(model, {"X": test}, fitted.predict(test), fitted.predict_proba(test), with_onnxruntime=False)


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_lightgbm_classifier(dtype, classes):
    x, y, test = table(dtype, classes, missing=dtype == "float32")
    fitted = lightgbm.LGBMClassifier(**LIGHTGBM).fit(x, named(y) if dtype == "float32" else y)
    model = convert_lightgbm(fitted, initial_types=declared(x), zipmap=dtype == "float32")
    agrees(model, {"X": test}, fitted.predict(test), fitted.predict_proba(test))


@pytest.mark.parametrize(
    ("options", "split"),
    [({}, None), ({}, 3), ({"objective": "poisson"}, 3), ({"objective": "quantile"}, None)],
)
def test_lightgbm_regressor(options, split):
    x, y, test = table(missing=True)
    fitted = lightgbm.LGBMRegressor(**options, **LIGHTGBM).fit(x, y + 0.5)
    agrees(
        convert_lightgbm(fitted, initial_types=declared(x), split=split), {"X": test}, fitted.predict(test)
    )


def test_lightgbm_with_categorical_splits():
    x, y, test = with_categories()
    fitted = lightgbm.LGBMClassifier(min_data_per_group=2, cat_smooth=1, **LIGHTGBM).fit(
        x, y, categorical_feature=[0]
    )
    model = convert_lightgbm(fitted, initial_types=declared(x))
    assert b"BRANCH_EQ" in model.SerializeToString()
    agrees(model, {"X": test}, fitted.predict(test), fitted.predict_proba(test))
