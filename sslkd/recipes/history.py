"""Decides which results of earlier runs stay in the report.

EXP/runs.json records the settings with which each method last ran at each budget. Its results stay while every step
that they depend on is up to date under those settings.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from sslkd.config import update_settings
from sslkd.data.options import LabelBudget
from sslkd.errors import UserError
from sslkd.io.atomic import write_json
from sslkd.io.textfile import read_json
from sslkd.methods.options import METHODS
from sslkd.recipes.method import load_planner
from sslkd.recipes.settings import RunSettings
from sslkd.recipes.stages import Pipeline, list_score_files
from sslkd.report.options import RUNS_FILE
from sslkd.workflow.step import Step, collect_dependencies

_ORACLE = "oracle"
# These do not change a result, so they are not recorded.
_EXECUTION_KEYS = ("nj", "cmd", "train_cmd")


class RunRecord(NamedTuple):
    """The resolved settings with which `method`, or the oracle, ran at `budget`."""

    budget: str
    method: str
    settings: dict[str, Any]

    @property
    def key(self) -> tuple[LabelBudget, str]:
        """The identity of the record: a later run with the same key replaces it."""
        return LabelBudget.parse(self.budget), self.method

    @property
    def supervised_budget(self) -> str | None:
        """The budget of the supervised system that the method is measured against, if it has one."""
        is_supervised = self.method in METHODS and METHODS[self.method].reference == "supervised"
        return self.settings["selftrain"]["audio"] if is_supervised else None


class RunHistory:
    """The records of the current run, and those of earlier runs divided into valid and stale ones."""

    def __init__(self, pipeline: Pipeline, steps: Sequence[Step], add_defaults: Callable[[Step], Step]) -> None:
        """`steps` are the current run's, after `add_defaults`. Stamps are compared with the files as they are now."""
        self._pipeline, self._add_defaults = pipeline, add_defaults
        self._path = pipeline.exp / RUNS_FILE
        self._steps = {step.name: step for step in steps}
        self.records = list(_create_records(pipeline.settings))
        self.stale_records: list[RunRecord] = []
        current_keys = {record.key for record in self.records}
        for record in self._read_records():
            if record.key in current_keys:
                continue
            if earlier_steps := self._plan_valid_steps(record):
                self.records.append(record)
                self._steps |= {step.name: step for step in earlier_steps}
            else:
                self.stale_records.append(record)

    def plan_report(self, includes_skipped_steps: bool = False) -> Step:
        """Return the step that reports the current and the valid earlier results."""
        steps = [step for step in self._steps.values() if includes_skipped_steps or not step.is_skipped]
        supervised_budget = self._get_supervised_budget() or self._pipeline.settings.selftrain.audio
        return self._add_defaults(self._pipeline.plan_report(steps, supervised_budget))

    def write_records(self) -> None:
        """Replace EXP/runs.json with the current and the valid earlier records."""
        write_json(self._path, [record._asdict() for record in self.records])

    def _read_records(self) -> list[RunRecord]:
        try:
            return [RunRecord(**fields) for fields in read_json(self._path)] if self._path.exists() else []
        except TypeError:
            raise UserError(f"{self._path}: is not a list of sslkd's run records; move it out of EXP") from None

    def _get_supervised_budget(self) -> str | None:
        return next((record.supervised_budget for record in self.records if record.supervised_budget), None)

    @cached_property
    def _are_shared_steps_current(self) -> bool:
        steps = map(self._add_defaults, self._pipeline.plan_shared_steps())
        return all(step.compute_stamp(self._pipeline.exp).is_valid() for step in steps if step.outputs)

    def _plan_valid_steps(self, record: RunRecord) -> list[Step]:
        """Return the steps of `record`, or an empty list if its results are stale."""
        # A UserError means that the recorded settings no longer apply, as when a custom model's module is gone.
        with suppress(UserError):
            settings = update_settings(RunSettings(), record.settings)
            pipeline = Pipeline(self._pipeline.data, self._pipeline.exp, settings)
            steps = list(map(self._add_defaults, _plan_steps(pipeline, record)))
            if (
                self._is_comparable(record, settings)
                and not self._conflicts_with_newer_steps(steps)
                and self._are_shared_steps_current
                and all(step.is_skipped or step.compute_stamp(pipeline.exp).is_valid() for step in steps)
            ):
                return steps
        return []

    def _is_comparable(self, record: RunRecord, settings: RunSettings) -> bool:
        """The report measures all students against one oracle, and all self-training against one supervised budget."""
        current = self._pipeline.settings
        if record.method == _ORACLE:
            has_same_baseline = not current.oracle_method or current.baseline == settings.baseline
            return current.oracle != "false" and has_same_baseline
        return not record.supervised_budget or self._get_supervised_budget() in (None, record.supervised_budget)

    def _conflicts_with_newer_steps(self, steps: Sequence[Step]) -> bool:
        """Whether a newer run redefines one of `steps`, or reports one of its systems under another spelling."""

        def get_result_key(path: Path) -> tuple[object, ...]:
            budget, *parts = path.relative_to(self._pipeline.exp).parts
            return LabelBudget.parse(budget), *parts

        reported = {get_result_key(path): path for path in list_score_files(self._steps.values())}
        is_redefined = any(self._steps.get(step.name, step) != step for step in steps)
        return is_redefined or any(reported.get(get_result_key(path), path) != path for path in list_score_files(steps))


def _create_records(settings: RunSettings) -> Iterator[RunRecord]:
    values = {key: value for key, value in asdict(settings).items() if key not in _EXECUTION_KEYS}
    yield from (RunRecord(budget, method, values) for method in settings.methods for budget in settings.budgets)
    if settings.has_oracle:
        yield RunRecord("100", _ORACLE, values)


def _plan_steps(pipeline: Pipeline, record: RunRecord) -> list[Step]:
    """Return the steps that the results of `record` depend on, apart from stages 1 to 3's shared ones."""
    settings = pipeline.settings
    if record.method == _ORACLE:
        # With a budget of 100, the oracle is a copy of that budget's baseline.
        steps, full_budget = pipeline.plan_oracle_steps(), pipeline.full_budget
        candidates = pipeline.plan_budget_steps(full_budget, settings.methods) if full_budget else []
        return collect_dependencies(steps, candidates) + steps
    dependencies = [name for name in METHODS[record.method].optional_dependencies if name in settings.methods]
    shared_steps = load_planner(record.method).plan_shared_steps(pipeline)
    return [*shared_steps, *pipeline.plan_budget_steps(record.budget, [record.method, *dependencies])]
