"""scikit-learn's transformers of numbers, categories, dicts and text, as skl2onnx converts them."""

import numpy as np
import pandas as pd
import pytest
from skl2onnx import to_onnx
from skl2onnx.common import data_types as types
from sklearn import decomposition, feature_selection, impute, preprocessing
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction import DictVectorizer, FeatureHasher
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline, make_union

from tests.classical.engines import sessions, strings
from tests.classical.exports.data import OPSETS, agrees, named, table
from tests.classical.exports.test_estimators import label

pytestmark = pytest.mark.workload
SCALERS = [
    preprocessing.StandardScaler(),
    preprocessing.RobustScaler(),
    preprocessing.MaxAbsScaler(),
    preprocessing.Normalizer("l1"),
    preprocessing.Normalizer("l2"),
]
TRANSFORMERS = [
    preprocessing.Binarizer(threshold=0.5),
    preprocessing.KBinsDiscretizer(3, encode="onehot-dense", strategy="uniform"),
    preprocessing.MinMaxScaler(),
    preprocessing.PolynomialFeatures(),
    preprocessing.PowerTransformer(),
    decomposition.PCA(3, whiten=True),
    decomposition.KernelPCA(3, kernel="rbf"),
    feature_selection.SelectKBest(k=3),
    make_union(preprocessing.StandardScaler(), decomposition.TruncatedSVD(2)),
]
CORPUS = [
    "The cat sat on the mat.",
    "THE DOG ate the cat's dinner, and the mat",
    "Stocks fell by 12 points on Monday",
    "On Monday the market rose; stocks, stocks everywhere",
    "Un café crème, s'il vous plaît, à l'Été",
]
TEXTS = strings(["the cat fell on the mat on Monday", "", "nothing known", "?!", *CORPUS[:4]])
TEXT = [("X", types.StringTensorType([None]))]
LOCALE = {"locale": "C.UTF-8"}  # onnxruntime's default is not installed everywhere


@pytest.mark.parametrize(
    ("transformer", "dtype"),
    [(scaler, dtype) for scaler in SCALERS for dtype in ("float32", "float64", "int64")]
    + [(transformer, "float32") for transformer in TRANSFORMERS],
    ids=label,
)
def test_transformers(transformer, dtype):
    x, y, test = table(dtype)
    fitted = clone(transformer).fit(x, y)
    agrees(to_onnx(fitted, x[:1], target_opset=OPSETS), {"X": test}, fitted.transform(test))


@pytest.mark.parametrize("dtype", ["float32", "int64"])  # skl2onnx cannot convert it for float64
def test_the_max_norm_takes_magnitudes_unlike_onnxruntimes(dtype):
    x, _, test = table(dtype)
    fitted = preprocessing.Normalizer("max").fit(x)
    model = to_onnx(fitted, x[:1], target_opset=OPSETS)
    agrees(model, {"X": test}, fitted.transform(test), with_onnxruntime=False)


@pytest.mark.parametrize(
    ("imputer", "dtype"),
    [
        (impute.SimpleImputer(), "float32"),
        (impute.SimpleImputer(strategy="median"), "float32"),
        (impute.KNNImputer(), "float32"),
    ],
    ids=label,
)
def test_imputers(imputer, dtype):
    x, _, test = table(dtype, missing=dtype == "float32")
    fitted = clone(imputer).fit(x)
    agrees(to_onnx(fitted, x[:1], target_opset=OPSETS), {"X": test}, fitted.transform(test))


@pytest.mark.parametrize("as_strings", [False, True])
@pytest.mark.parametrize(
    "encoder",
    [
        preprocessing.OneHotEncoder(handle_unknown="ignore"),
        preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1),
        preprocessing.TargetEncoder(target_type="continuous"),
    ],
    ids=label,
)
def test_encoders_with_unknown_categories(encoder, as_strings):
    x, y, test = table("int64")
    x, test = (rows.astype(str).astype(object) if as_strings else rows for rows in (x[:30, :2], test[:, :2]))
    fitted = clone(encoder).fit(x, y[:30])
    declared = (types.StringTensorType if as_strings else types.Int64TensorType)([None, 2])
    agrees(
        to_onnx(fitted, initial_types=[("X", declared)], target_opset=OPSETS),
        {"X": test},
        fitted.transform(test),
    )


@pytest.mark.parametrize("encoder", [preprocessing.LabelEncoder(), preprocessing.LabelBinarizer()], ids=label)
def test_encoders_of_labels(encoder):
    y = table()[1] * 2
    agrees(
        to_onnx(encoder.fit(y), initial_types=[("X", types.Int64TensorType([None]))]),
        {"X": y},
        encoder.transform(y),
    )


def test_a_table_of_mixed_columns():
    x, y, _ = table(missing=True)
    frame = pd.DataFrame(
        {"size": x[:, 0], "count": np.arange(200) % 7, "colour": named(np.arange(200) // 51)}
    )
    columns = make_column_transformer(
        (make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler()), ["size"]),
        (preprocessing.RobustScaler(), ["count"]),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), ["colour"]),
    )
    fitted = make_pipeline(columns, RandomForestClassifier(9, max_depth=3, random_state=0)).fit(
        frame[:150], y[:150]
    )
    kinds = types.FloatTensorType, types.Int64TensorType, types.StringTensorType
    model = to_onnx(
        fitted, initial_types=[(name, kind([None, 1])) for name, kind in zip(frame, kinds, strict=True)]
    )
    feeds = {name: frame[[name]].to_numpy() for name in frame}
    agrees(model, feeds, fitted.predict(frame), fitted.predict_proba(frame))


def test_a_pipeline_that_takes_dicts():
    rows = [{"a": 1, "b": 2.5}, {"b": 1, "c": -3}, {"c": 2}]
    fitted = make_pipeline(DictVectorizer(), preprocessing.MaxAbsScaler(), Ridge()).fit(rows, [1, 2, 4])
    declared = types.DictionaryType(types.StringTensorType([1]), types.FloatTensorType([]))
    row = {"a": 2.0, "c": 1.0, "unknown": 5.0}
    agrees(to_onnx(fitted, initial_types=[("X", declared)]), {"X": row}, fitted.predict([row]))


def test_feature_hasher():
    x = strings([["cat", "dog"], ["größe", "cat"], ["a longer string", "x"]])
    hasher = FeatureHasher(16, input_type="string", dtype=np.float32).fit(x)
    agrees(
        to_onnx(hasher, initial_types=[("X", types.StringTensorType([None, 2]))]),
        {"X": x},
        hasher.transform(x),
    )


@pytest.mark.parametrize(
    ("vectorizer", "options"),
    [
        (CountVectorizer(), {}),
        (CountVectorizer(binary=True, lowercase=False), {}),
        (CountVectorizer(token_pattern="[^ ]+"), {"separators": [" "]}),
        (CountVectorizer(analyzer="char", ngram_range=(1, 2)), {}),
        (TfidfVectorizer(ngram_range=(1, 3)), {"tokenexp": r"\b\w\w+\b"}),
        (TfidfVectorizer(ngram_range=(2, 2)), {"tokenexp": r"\b\w\w+\b", "keep_empty_string": True}),
        (TfidfVectorizer(stop_words=["the", "on"], norm="l1", max_features=10), {}),
    ],
    ids=label,
)
def test_vectorizers(vectorizer, options):
    fitted = clone(vectorizer).fit(CORPUS[:4])
    model = to_onnx(fitted, initial_types=TEXT, options=LOCALE | options)
    for texts in (TEXTS, TEXTS[1:2]):
        agrees(model, {"X": texts}, fitted.transform(texts))


def test_accents_are_kept():
    fitted = TfidfVectorizer().fit(CORPUS)
    model = to_onnx(fitted, initial_types=TEXT, options=LOCALE | {"tokenexp": r"[\pL\pN_]{2,}"})
    agrees(model, {"X": strings(CORPUS)}, fitted.transform(CORPUS))


@pytest.mark.parametrize("classifier", [LogisticRegression(), MultinomialNB()], ids=label)
def test_a_classifier_of_text(classifier):
    fitted = make_pipeline(TfidfVectorizer(), classifier).fit(CORPUS[:4], ["pets", "pets", "pets", "money"])
    model = to_onnx(fitted, initial_types=[("X", types.StringTensorType([None, 1]))])
    expected = fitted.predict(TEXTS), fitted.predict_proba(TEXTS)
    agrees(model, {"X": TEXTS[:, None]}, *expected, with_onnxruntime=False)  # it lacks the default locale
    assert [list(map(len, s.run(None, {"X": TEXTS[:0, None]}))) for s in sessions(model)] == [[0, 0]] * 3
