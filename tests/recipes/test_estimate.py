import re
from pathlib import Path

import pytest

from sslkd.data.datadir import DataDir
from sslkd.data.durations import estimate_total_seconds, measure_durations
from sslkd.models.network import Network
from sslkd.recipes import estimate
from sslkd.training.options import get_preset_settings
from sslkd.workflow.scheduler import Scheduler


@pytest.fixture
def read_plan(cli, data, monkeypatch):
    """Returns the estimated minutes of each stage, without running any."""
    monkeypatch.setattr(Scheduler, "run", lambda self, steps: None)
    monkeypatch.setattr(estimate, "_measure_gflop_rate", lambda: 0.01)

    def read(*flags):
        log = cli("run", "--data=data", "--exp=exp", "--stop-stage=6", *flags).err
        lines = re.findall(r"plan: (\d), .*: about (\S+) (min|h)", log)
        return {int(stage): float(value) * (60 if unit == "h" else 1) for stage, value, unit in lines}

    return read


def test_estimate_follows_the_settings_and_the_budget(read_plan):
    short, long = (read_plan(f"--set=student.epochs={epochs}") for epochs in (10000, 30000))
    assert list(short) == [1, 2, 3, 4, 5, 6]
    assert long[6] == pytest.approx(3 * short[6], rel=0.05) and long[4] == short[4]
    full, half = (read_plan(f"--budgets={budget}", "--set=teacher.epochs=100000") for budget in (100, 50))
    assert half[4] == pytest.approx(full[4] / 2, rel=0.05) and half[6] == full[6]


def test_total_duration_is_that_of_the_audio_or_of_the_features(finished, tmp_path):
    directory = DataDir(finished.data / "dev")
    expected = sum(measure_durations(directory).values())
    assert estimate_total_seconds(directory) == pytest.approx(expected, rel=0.25)
    (tmp_path / "feats.scp").write_text((finished.exp / "feats/dev/feats.scp").read_text())
    assert estimate_total_seconds(DataDir(tmp_path)) == pytest.approx(expected, rel=0.25)


def test_plan_runs_no_command_of_the_data(cli, data, read_plan):
    wav_scp = data / "train/wav.scp"
    wav_scp.write_text(re.sub(r" (.*)", r" touch executed; cat \1 |", wav_scp.read_text()))
    log = cli("run", "--data=data", "--exp=exp", "--stop-stage=6").err
    assert "plan: 6, train the student (100.student)\n" in log and not Path("executed").exists()


@pytest.mark.parametrize(
    ("role", "criterion", "dimension"), [("student", "frame", 39), ("teacher", "frame", 39), ("student", "ctc", 64)]
)
def test_products_per_frame_are_about_the_number_of_weights(role, criterion, dimension):
    settings = get_preset_settings("default", role, criterion)
    weight_count = sum(parameter.numel() for parameter in Network(settings, dimension, 40).parameters())
    expected = weight_count / settings.stride / settings.subsampling
    assert estimate._count_products_per_frame(settings) == pytest.approx(expected, rel=0.15)
