"""`RSLRPlusClassifier` as a citizen of scikit-learn."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.decomposition import PCA
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from rslr import RSLRPlusClassifier
from rslr.errors import InputError
from rslr.plus.numerics import toy_domains

TOY = toy_domains([40] * 4, [40] * 4, spread=0.7)


@parametrize_with_checks([RSLRPlusClassifier()])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_the_labels_before_a_correction_still_show_the_confusions():
    names = np.array(["a", "b", "c", "d"])
    before, trusted = names[TOY.noisy_labels], TOY.true_labels != TOY.noisy_labels
    model = RSLRPlusClassifier().fit(TOY.x_s, names[TOY.true_labels], trusted=trusted, y_before=before)
    assert 1 - model.transition_matrix_.diagonal().mean() == pytest.approx(trusted.mean(), abs=0.03)
    assert not model.label_issue_mask_.any()


def test_data_frames_and_string_labels():
    names, columns = np.array(["NA", "007", "cat", "Dog"]), [f"f{i}" for i in range(16)]
    source, target = pd.DataFrame(TOY.x_s, columns=columns), pd.DataFrame(TOY.x_t, columns=columns)
    labels = pd.Series(names[TOY.noisy_labels])
    model = RSLRPlusClassifier().fit(source, labels, X_target=target)
    assert model.score(target, names[TOY.target_labels]) > 0.97
    assert np.mean(model.refined_labels_ == names[TOY.true_labels]) > 0.97
    with pytest.raises(InputError, match=r"X_target cannot be used.*feature names"):
        model.fit(source, labels, X_target=target[columns[::-1]])


@pytest.mark.parametrize("transformer", [StandardScaler(), PCA(6)])
def test_a_pipeline_transforms_the_target(transformer):
    x_s, x_t = 100 * TOY.x_s + 500, 100 * TOY.x_t + 500
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(transformer, RSLRPlusClassifier(), transform_input=["X_target"])
        pipeline.fit(x_s, TOY.noisy_labels, X_target=x_t)
    assert pipeline.score(x_t, TOY.target_labels) > 0.95


def test_an_untransformed_target_is_refused():
    pipeline = make_pipeline(StandardScaler(), RSLRPlusClassifier())
    with pytest.raises(InputError, match="transform_input"):
        pipeline.fit(TOY.x_s, TOY.noisy_labels, rslrplusclassifier__X_target=TOY.x_t)
    with sklearn.config_context(enable_metadata_routing=True):
        inner = make_pipeline(PCA(), RSLRPlusClassifier(), transform_input=["X_target"])
        for careless in (pipeline, make_pipeline(StandardScaler(), inner)):
            with pytest.raises(InputError, match="transform_input"):
                careless.fit(TOY.x_s, TOY.noisy_labels, X_target=TOY.x_t)


def test_pipelines_with_nothing_to_transform_are_accepted():
    bare = make_pipeline("passthrough", RSLRPlusClassifier())
    assert bare.fit(TOY.x_s, TOY.noisy_labels, rslrplusclassifier__X_target=TOY.x_t)[-1].adapted_
    no_target = make_pipeline(StandardScaler(), RSLRPlusClassifier())
    assert cross_val_score(no_target, TOY.x_s, TOY.true_labels, cv=2).mean() > 0.97


def test_settings_need_no_numpy_and_the_estimator_no_torch():
    script = (
        "import sys, rslr.plus.settings; assert 'numpy' not in sys.modules;"
        "from rslr import RSLRPlusClassifier; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
