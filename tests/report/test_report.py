import base64
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats

from sslkd.report import tables
from sslkd.scoring.bootstrap import compute_bootstrap_interval


def test_bootstrap_intervals_match_scipy():
    rng = np.random.default_rng(0)
    totals = rng.integers(500, 1500, 15)
    system_correct = rng.binomial(totals, rng.uniform(0.5, 0.8, 15))
    baseline_correct = system_correct - rng.integers(5, 30, 15)

    def compute_gain(correct, subtracted, total, axis):
        return 100 * (correct.sum(axis) - subtracted.sum(axis)) / total.sum(axis)

    def compute_expected_interval(subtracted):
        samples = system_correct, subtracted, totals
        result = stats.bootstrap(samples, compute_gain, paired=True, method="percentile", random_state=0)
        return tuple(result.confidence_interval)

    system = dict(enumerate(zip(system_correct, totals, strict=True)))
    baseline = dict(enumerate(zip(baseline_correct, totals, strict=True)))
    assert compute_bootstrap_interval(system) == pytest.approx(
        compute_expected_interval(np.zeros_like(totals)), abs=0.4
    )
    assert compute_bootstrap_interval(system, baseline) == pytest.approx(
        compute_expected_interval(baseline_correct), abs=0.05
    )
    assert compute_bootstrap_interval({"only_speaker": [1, 2]}) is None


def test_tables_report_regression_and_recovered_fraction_of_oracle_gap():
    common_fields = {"set": "test", "metric": "frame_accuracy", "labelled_minutes": 1, "dev_minutes": 1}
    values = [(1, "baseline", 50), (1, "student", 49), (10, "baseline", 60), (10, "student", 69), (100, "oracle", 72)]
    rows = [common_fields | {"budget": budget, "system": system, "value": value} for budget, system, value in values]
    assert "At 1%, the student did not beat its baseline: -1.00" in tables.build_score_table(rows).notes[0]
    assert tables.build_gain_table(rows).body[1][-1] == "75%"


def test_report_is_self_contained_and_escapes_names(cli, finished):
    exp = Path("<script>|*")
    shutil.copytree(finished.exp / "sets", exp / "sets")
    Path("corpus.txt").write_text("part of TIMIT\n")
    cli("report", "--data=.", exp, *finished.exp.glob("50/*/scores.json"))
    page, markdown = (exp / "report.html").read_text(), (exp / "report.md").read_text()
    assert "<script" not in page and "http" not in page and markdown.startswith(r"# Results of \<script\>\|\*")
    assert all(" / 69.06" in text and "not comparable" in text for text in (page, markdown))
    figures = [ElementTree.fromstring(base64.b64decode(svg)) for svg in re.findall('base64,([^"]+)', page)]
    assert len(figures) == 4 and "Hz" in "".join(figures[-1].itertext())
