import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from sslkd.transform.lda import fit_lda


def test_lda_projection_matches_sklearn():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=3000)
    features = rng.normal(size=(3000, 5)) @ rng.normal(size=(5, 5)) + rng.normal(size=(3, 5))[labels]
    affine = fit_lda(features, labels, 1e-9)
    actual = features @ affine[:-1] + affine[-1]
    expected = LinearDiscriminantAnalysis().fit_transform(features, labels)
    np.testing.assert_allclose(np.abs(actual), np.abs(expected), atol=1e-3, rtol=1e-3)
