"""The ops of text pipelines."""

import locale
import sys

import numpy as np
import pytest

import ep_cuda
from ep_cuda.registry.base.declaration import MICROSOFT
from tests.classical.engines import gives, matches_onnxruntime, node, refuses, strings
from tests.models import build, f32

TEXTS = strings(["The cat's café, 2 cats;; abab", "", "größer  als\tΩμέψω\n", " ;"])
TOKENIZER = {"domain": MICROSOFT, "mark": 0, "mincharnum": 1, "pad_value": "#"}


@pytest.mark.parametrize("mark", [0, 1])
@pytest.mark.parametrize(
    "options",
    [
        {"tokenexp": "[a-zA-Z0-9_]+"},
        {"tokenexp": r"\b\w\w+\b"},
        {"tokenexp": r"\pL+|[[:digit:]]", "mincharnum": 3},
        {"tokenexp": "c|cat|(ca)ts"},
        {"tokenexp": "ab|bab", "mincharnum": 3},
        {"tokenexp": "."},
        {"separators": [""]},
        {"separators": [" ", ";|,", r"\s+"]},
        {"separators": ["a|at", " "], "mincharnum": 2},
    ],
    ids=str,
)
def test_tokenizer(options, mark):
    model = node("Tokenizer", {"x": TEXTS}, **TOKENIZER | options | {"mark": mark})
    matches_onnxruntime(
        model, *({"x": x} for x in (TEXTS, TEXTS.reshape(2, 2), TEXTS[1:2], TEXTS[:0], TEXTS[:0, None]))
    )


def test_a_pattern_that_matches_nothing_gives_no_token():
    feeds = {"x": strings(["ab 1"])}
    gives(node("Tokenizer", feeds, tokenexp="[a-z]*", **TOKENIZER), feeds, strings([["ab"]]))
    gives(node("Tokenizer", feeds, separators=[" *"], **TOKENIZER), feeds, strings([["ab", "1"]]))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"tokenexp": "(?u)a"}, "no regular expression of RE2"),
        ({"tokenexp": "a", "mincharnum": 0}, "not positive"),
    ],
)
def test_tokenizer_names_mistakes(options, complaint):
    refuses(node("Tokenizer", {"x": TEXTS}, **TOKENIZER | options), {"x": TEXTS}, complaint)


@pytest.mark.parametrize("is_case_sensitive", [0, 1])
@pytest.mark.parametrize("action", ["NONE", "LOWER", "UPPER"])
def test_string_normalizer(action, is_case_sensitive):
    x = strings(["The", "the", "the Café", "", "grüßen", "ÉTÉ"])
    options = {
        "case_change_action": action,
        "is_case_sensitive": is_case_sensitive,
        "stopwords": ["the", "été"],
    }
    model, before = (
        node("StringNormalizer", {"x": x}, domain="", locale="C.UTF-8", **options),
        locale.setlocale(locale.LC_ALL),
    )
    matches_onnxruntime(model, *({"x": texts} for texts in (x, x[None], x[1:2], x[None, 1:2])))
    assert locale.setlocale(locale.LC_ALL) == before


@pytest.mark.parametrize("pattern", [r"\w+", r"\p{Greek}+|[[:alpha:]]+", r"\d"])
def test_regex_full_match(pattern):
    x = strings(["abc", "café", "Ωμ", "٣", "3", ""])
    matches_onnxruntime(node("RegexFullMatch", {"x": x}, domain="", pattern=pattern), {"x": x})


@pytest.mark.parametrize("engine", ["cpu", "emulator"])
@pytest.mark.parametrize(
    "nodes",
    [
        'y = RegexFullMatch<pattern="a">(x)',
        'y = RegexFullMatch<pattern="a">(constant)',
        """y = If(c) <then_branch = a () => (t) { t = RegexFullMatch<pattern="a">(x) },
                      else_branch = b () => (u) { u = Equal(x, x) }>""",
        'y = com.microsoft.Tokenizer<mark=0, mincharnum=1, pad_value="", tokenexp="a">(x)',
        'y = com.microsoft.Tokenizer<mark=0, mincharnum=1, pad_value="", separators=[" "]>(x)',
    ],
    ids=["match", "constant", "branch", "tokens", "separators"],
)
def test_a_missing_re2_is_named_at_load(monkeypatch, nodes, engine):
    monkeypatch.setitem(sys.modules, "re2", None)
    model = build(nodes, {"x": TEXTS, "c": np.array(True)}, "y", {"constant": TEXTS}, shapes={"x": ["n"]})
    with pytest.raises(ep_cuda.Error, match="Install the package google-re2"):
        ep_cuda.InferenceSession(model, engine)


def test_single_characters_need_no_re2(monkeypatch):
    monkeypatch.setitem(sys.modules, "re2", None)
    feeds = {"x": strings(["ab"])}
    gives(node("Tokenizer", feeds, tokenexp=".", **TOKENIZER), feeds, strings([["a", "b"]]))


def vectorizer(x, **options):
    pool = {"pool_strings": list("abcabbacaabc"), "ngram_counts": [0, 3, 9], "ngram_indexes": list(range(7))}
    defaults = {"mode": "TF", "min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 0}
    return node("TfIdfVectorizer", {"x": x}, domain="", **pool | defaults | options)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(("shortest", "longest", "skips"), [(1, 3, 0), (1, 2, 2), (2, 3, 9), (1, 1, 1)])
def test_counts_of_strings(shortest, longest, skips, mode):
    x = strings([list("abcabxca"), list("axbxc###")])
    options = {"min_gram_length": shortest, "max_gram_length": longest, "max_skip_count": skips}
    model = vectorizer(x, mode=mode, weights=np.linspace(0.5, 2, 7).tolist(), **options)
    matches_onnxruntime(model, {"x": x}, {"x": x[0]}, {"x": x[:, :0]}, {"x": x[:, :1]})


def test_counts_of_no_texts():
    x = np.empty((0, 0), object)
    gives(vectorizer(x), {"x": x}, f32(np.empty((0, 7))))
