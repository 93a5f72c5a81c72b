"""An estimator gets the user's own frame. Each reference calls it on a frame that pandas has changed."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC

import explainmetrics as em
from explainmetrics import functional as fn

ROWS = 70
CITIES = np.array(["Bern", "Oslo", "Rome"])


def one_hot(*before):
    return make_pipeline(*before, OneHotEncoder(handle_unknown="ignore", sparse_output=False))


def by_repr():
    """It tells 2 from 2.0, and None from NaN."""
    return one_hot(FunctionTransformer(lambda x: x.astype(object).map(repr)))


def filled():
    return FunctionTransformer(lambda x: x.astype(float).fillna(-1))


def with_gaps(values, gap):
    return [gap if row % 7 == 3 else x for row, x in enumerate(values)]


# For each kind of column: its values from codes 0 to 2, and what a pipeline does with it.
KINDS = {
    "float32": (lambda c: pd.Series(c / 3, dtype="float32"), StandardScaler),
    "integer": (lambda c: pd.Series(c + 5), by_repr),
    "huge integer": (lambda c: pd.Series(c + 2**40), by_repr),
    "flag": (lambda c: pd.Series(c > 0), by_repr),
    "nullable integer": (lambda c: pd.Series(with_gaps(c, None), dtype="Int16"), filled),
    "nullable flag": (lambda c: pd.Series(with_gaps(c > 0, None), dtype="boolean"), by_repr),
    "arrow float": (lambda c: pd.Series(with_gaps(c / 2, None), dtype="float64[pyarrow]"), filled),
    "arrow string": (lambda c: pd.Series(CITIES[c], dtype="string[pyarrow]"), one_hot),
    "objects": (lambda c: pd.Series(with_gaps(CITIES[c].tolist(), None), dtype=object), by_repr),
    "imputed": (lambda c: pd.Series(with_gaps(CITIES[c], np.nan)), lambda: one_hot(SimpleImputer(strategy="constant"))),
    "category": (lambda c: pd.Series(pd.Categorical(10 * c, [20, 0, 10])), one_hot),
    "date": (
        lambda c: pd.Series(pd.to_datetime(c * 40, unit="D", utc=True)),
        lambda: FunctionTransformer(lambda x: x.apply(lambda dates: dates.dt.month)),
    ),
    "text": (lambda c: pd.Series([f"from {city} {n}" for n, city in enumerate(CITIES[c])]), CountVectorizer),
    "dropped": (lambda c: pd.Series([[n] for n in c]), lambda: "drop"),
}


def problem(kinds, seed, classifier=None):
    draw = np.random.default_rng(seed)
    codes = draw.integers(3, size=(len(kinds), ROWS))
    frame = pd.DataFrame(
        {"age": draw.normal(size=ROWS)} | {x: KINDS[x][0](c) for x, c in zip(kinds, codes, strict=True)}
    )
    frame.index = 1000 + draw.permutation(ROWS)
    labels = pd.Series(np.where(frame.age + (codes - 1).sum(0) + draw.normal(size=ROWS) > 0, "yes", "no"), frame.index)
    steps = [(x, KINDS[x][1](), x if x == "text" else [x]) for x in kinds]
    columns = ColumnTransformer([("age", "passthrough", ["age"]), *steps], sparse_threshold=0)
    return make_pipeline(columns, classifier or LogisticRegression()).fit(frame, labels), frame, labels


def with_row(frame, name, row):
    """The frame with one column's cell in `row` everywhere."""
    return frame.assign(**{name: frame[name].iloc[[row] * len(frame)].set_axis(frame.index)})


def older(rows):
    return rows.assign(age=rows.age + 1)


def effects(model, data, edit, metric_options=(), **options):
    metric = {"e": em.EditEffect(edit, **dict(metric_options))}
    return em.evaluate(model, data, metric, progress=False, **options).scores["model"]["e"].numpy()


def close(found, wanted):
    np.testing.assert_allclose(np.asarray(found), wanted, atol=1e-5)


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from(list(KINDS)), min_size=1, max_size=4, unique=True), st.integers(0, 99), st.integers(0, 4)
)
def test_random_frames_and_pipelines_against_the_estimator(kinds, seed, row):
    model, frame, labels = problem(kinds, seed)
    untouched, intact = frame.copy(), model.predict_proba(frame)[:, 1]
    options = {"target": "yes", "attribute_kwargs": {"baseline": frame.iloc[[row]]}}
    falls = [intact - model.predict_proba(with_row(frame, name, row))[:, 1] for name in frame]
    close(em.explain(model, frame, "occlusion", **options), np.stack(falls, 1))
    close(effects(model, (frame, labels), older, target="yes"), model.predict_proba(older(frame))[:, 1] - intact)
    pd.testing.assert_frame_equal(frame, untouched)


@pytest.mark.parametrize(
    ("kind", "removed"),
    [("integer", 0), ("flag", False), ("arrow string", "Bern"), ("imputed", "Bern"), ("category", 20), ("text", "")],
)
def test_the_default_baseline_does_not_depend_on_the_rows(kind, removed):
    model, frame, _ = problem([kind], 0)
    wanted = (model.predict_proba(frame) - model.predict_proba(frame.assign(**{kind: removed})))[:, 1]
    close(em.explain(model, frame, "occlusion", target=1)[:, 1], wanted)
    close(em.explain(model, frame[5:7], "occlusion", target=1)[:, 1], wanted[5:7])


def test_one_hot_integers_are_removed_to_a_known_category():
    frame = pd.DataFrame({"zip": np.arange(ROWS) % 3 + 7})
    model = make_pipeline(OneHotEncoder(), LogisticRegression()).fit(frame, frame.zip > 7)
    wanted = (model.predict_proba(frame) - model.predict_proba(frame.assign(zip=7)))[:, 1]
    close(em.explain(model, frame, "occlusion", target=True)[:, 0], wanted)


def test_a_fraction_is_refused_only_for_a_column_that_is_read_as_an_integer():
    options = {"target": 1, "attribute_kwargs": {"baseline": pd.Series({"nullable integer": 0.5})}}
    model, frame, _ = problem(["nullable integer"], 0)
    wanted = model.predict_proba(frame) - model.predict_proba(frame.assign(**{"nullable integer": 0.5}))
    close(em.explain(model, frame, "occlusion", **options)[:, 1], wanted[:, 1])
    model, frame, _ = problem(["integer"], 0)
    with pytest.raises(ValueError, match=r"2\.0 otherwise than 2"):
        em.explain(model, frame, "occlusion", attribute_kwargs={"baseline": frame.mean()})


def test_a_function_gets_the_frame_unless_it_is_all_numbers():
    model, frame, labels = problem(["arrow string"], 0)
    model[0].named_transformers_["arrow string"][-1].handle_unknown = "error"

    def function(rows):
        return model.predict_proba(rows)

    wanted = (model.predict_proba(older(frame)) - model.predict_proba(frame))[:, 1]
    close(effects(function, (frame, labels == "yes"), older, target=1), wanted)
    with pytest.raises(ValueError, match=r"'arrow string'.*`baseline`") as caught:
        em.explain(function, frame, "occlusion")
    assert "unknown categories" in str(caught.value.__cause__)
    close(em.explain(lambda x: torch.cat([x, -x], 1), frame[["age"]], "occlusion", target=0), frame[["age"]])


def test_an_array_of_integers_keeps_its_dtype():
    rows = np.arange(2 * ROWS).reshape(-1, 2) % 5
    model = make_pipeline(FunctionTransformer(lambda x: x.astype(str)), one_hot(), LogisticRegression())
    model.fit(rows, rows[:, 0] > 2)
    wanted = (model.predict_proba(rows) - model.predict_proba(rows * [0, 1]))[:, 1]
    close(em.explain(model, rows, "occlusion", target=1)[:, 0], wanted)


def test_a_threshold_decides_flips_and_the_prediction():
    model, frame, labels = problem(["flag"], 0, FixedThresholdClassifier(LogisticRegression(), threshold=0.15))
    predicted = model.predict(frame)
    assert (predicted != model.classes_[model.predict_proba(frame).argmax(1)]).any()
    close(effects(model, (frame, labels), older, {"measure": "flips"}), model.predict(older(frame)) != predicted)
    close(em.explain(model, frame, "occlusion"), em.explain(model, frame, "occlusion", target=predicted))
    maps = torch.rand(ROWS, 2)
    assert fn.deletion(model, maps, frame) == fn.deletion(model, maps, frame, predicted)


def test_an_svm_is_followed_by_its_decision_function_and_a_calibrated_one_by_its_probability():
    model, frame, labels = problem(["flag"], 0, SVC())
    rise = model.decision_function(older(frame)) - model.decision_function(frame)
    close(effects(model, (frame, labels), older), np.where(labels == "yes", rise, -rise))
    model, frame, labels = problem(["flag"], 0, CalibratedClassifierCV(SVC(), cv=2))
    close(
        effects(model, frame, older, target="no"),
        (model.predict_proba(older(frame)) - model.predict_proba(frame))[:, 0],
    )


def test_target_is_a_class_alone_and_in_a_list():
    frame = pd.DataFrame({"age": np.linspace(-1, 1, ROWS)})
    model = LogisticRegression().fit(frame, 1 + (frame.age > 0))
    wanted = (model.predict_proba(frame) - model.predict_proba(0 * frame))[:, :1]
    for target in (1, [1] * ROWS):
        close(em.explain(model, frame, "occlusion", target=target), wanted)
    with pytest.raises(ValueError, match=r"classes are \[1, 2\]"):
        em.explain(model, frame, "occlusion", target=0)


def test_labels_and_groups_are_matched_by_their_index():
    model, frame, labels = problem(["flag"], 0)
    groups, metric = pd.Series(np.arange(ROWS) // 5, frame.index), em.EditEffect(older)
    wanted = em.evaluate(model, (frame, labels), metric, groups=groups, progress=False)
    found = em.evaluate(model, (frame, labels.sort_index()), metric, groups=groups.sort_index(), progress=False)
    assert (found.rows, found.groups) == (wanted.rows, groups.tolist())
    assert fn.edit_effect(model, older, frame, labels.sort_index()) == fn.edit_effect(model, older, frame, labels)
    assert fn.edit_effect(model, older, frame, labels.reset_index(drop=True)) == pytest.approx(wanted.rows[0].mean)
    for data, other in ((frame, labels.index + 1), (frame.set_axis(frame.index - 1000), range(ROWS))):
        with pytest.raises(ValueError, match=r"labels\.loc\[data\.index\]"):
            em.evaluate(model, (data, labels.set_axis(other)), metric)


def test_a_page_shows_a_categorys_name():
    model, frame, labels = problem(["arrow string"], 0)
    page = em.evaluate(model, (frame, labels), em.SingleDeletion(), "occlusion", progress=False).to_html()
    assert any(f"arrow string = {city}" in page for city in CITIES)


def test_shap_values_of_other_rows_are_refused_beside_a_flag():
    shap = pytest.importorskip("shap")
    _, frame, labels = problem(["flag"], 0)
    model = RandomForestClassifier(3, random_state=0).fit(frame, labels)
    explainer, options = shap.TreeExplainer(model), {"progress": False, "controls": False}
    assert em.evaluate(model, (frame, labels), em.SingleDeletion(), explainer(frame), **options).rows[0].mean > 0
    with pytest.raises(ValueError, match="other samples"):
        em.evaluate(model, (frame, labels), em.SingleDeletion(), explainer(frame.sort_index()), **options)


@pytest.mark.parametrize("classes", [0, 2, 3])
@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_boosters(library, classes):
    boosting = pytest.importorskip(library)
    _, frame, _ = problem(["category", "flag"], 0)
    labels = (frame.age.rank() * classes // (ROWS + 1)).astype(int) if classes else frame.age
    settings = {"num_class": 3} if classes == 3 else {}
    if library == "lightgbm":
        settings |= {"objective": {0: "l2", 2: "binary", 3: "multiclass"}[classes], "verbose": -1}
        booster = boosting.train(settings, boosting.Dataset(frame, labels), 5)
        predict = booster.predict
    else:
        settings |= {"objective": {0: "reg:squarederror", 2: "binary:logistic", 3: "multi:softprob"}[classes]}
        booster = boosting.train(settings, boosting.DMatrix(frame, labels, enable_categorical=True), 5)

        def predict(rows):
            return booster.predict(boosting.DMatrix(rows, enable_categorical=True))

    rise = predict(older(frame)) - predict(frame)
    wanted = rise[range(ROWS), labels] if classes == 3 else np.where(labels == 0, -rise, rise)
    assert np.abs(wanted).max() > 0.05
    for model in (booster, booster.predict):
        close(effects(model, (frame, labels), older), wanted)


def test_an_edit_that_sets_a_category_keeps_the_columns_dtype():
    xgboost = pytest.importorskip("xgboost")
    frame = pd.DataFrame({"city": pd.Categorical(CITIES[np.arange(ROWS) % 3]), "age": np.arange(ROWS) / 2})
    model = xgboost.XGBRegressor(n_estimators=3, enable_categorical=True, n_jobs=1).fit(frame, np.arange(ROWS) % 3)
    in_oslo = frame.assign(city="Oslo").astype(frame.dtypes)
    found = fn.edit_effect(model, lambda d: d.assign(city="Oslo"), frame, reduction="none")
    np.testing.assert_allclose(found, model.predict(in_oslo) - model.predict(frame), atol=1e-6)


def test_a_dropped_column_of_periods_gets_no_attribution():
    frame = pd.DataFrame({"age": np.arange(ROWS) / 2, "month": pd.period_range("2020-01", periods=ROWS, freq="M")})
    model = make_pipeline(ColumnTransformer([("age", "passthrough", ["age"])]), LogisticRegression())
    maps = em.explain(model.fit(frame, frame.age > 9), frame, "occlusion")
    assert maps[:, 0].any()
    assert not maps[:, 1].any()


@pytest.mark.parametrize(
    ("model", "labels", "message"),
    [
        (SVC(decision_function_shape="ovo"), np.arange(ROWS) % 3, "each pair of classes"),
        (RandomForestClassifier(2), np.arange(2 * ROWS).reshape(ROWS, 2) // 3 % 2, "each of its outputs"),
    ],
)
def test_outputs_that_are_no_classes_are_refused(model, labels, message):
    x = np.arange(2.0 * ROWS).reshape(ROWS, 2)
    with pytest.raises(ValueError, match=message):
        em.evaluate(model.fit(x, labels), x, em.EditEffect(torch.neg), target=1, progress=False)
