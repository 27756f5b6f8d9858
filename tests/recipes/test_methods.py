"""The method registry agrees with the planners."""

from importlib import import_module

import pytest

from sslkd.methods.options import METHODS
from sslkd.recipes.experiment import PRELOAD_MODULES
from sslkd.recipes.settings import resolve_settings
from sslkd.recipes.stages import Pipeline, list_score_files


@pytest.mark.parametrize("method", METHODS)
def test_a_method_scores_its_systems_and_depends_on_no_later_stage(data, tmp_path, method):
    pipeline = Pipeline(data, tmp_path / "exp", resolve_settings({"methods": method, "budgets": "10,20"}))
    steps = [*pipeline.plan_shared_steps(), *pipeline.plan_budget_steps("10", [method]), *pipeline.plan_oracle_steps()]
    scored_systems = {path.parent.name for path in list_score_files(steps)}
    assert {system.name for system in METHODS[method].systems} <= scored_systems
    assert all(other.stage <= step.stage for step in steps for other in steps if step.depends_on(other))


def test_the_preloaded_modules_exist():
    assert all(map(import_module, PRELOAD_MODULES))
