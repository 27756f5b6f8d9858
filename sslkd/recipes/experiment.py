"""One run of the pipeline: selects its steps, checks their preconditions, and runs or prints them."""

import fcntl
import os
import shlex
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

import yaml

from sslkd.data.datadir import SET_NAMES
from sslkd.errors import UserError
from sslkd.io.atomic import write_lines
from sslkd.recipes.history import RunHistory
from sslkd.recipes.method import load_planner
from sslkd.recipes.settings import RunSettings
from sslkd.recipes.stage_table import STAGES
from sslkd.recipes.stages import CorpusPreparation, Pipeline
from sslkd.recipes.word_recognition import check_word_data
from sslkd.workflow.job_logs import print_status
from sslkd.workflow.jobs import JobManager
from sslkd.workflow.outputs import protect_outputs
from sslkd.workflow.scheduler import Scheduler
from sslkd.workflow.step import Step, collect_dependencies, list_outdated_steps

# Importing these must not start a thread or initialise CUDA, because neither survives a fork.
PRELOAD_MODULES = ("sslkd.training.trainer", "sslkd.inference.recognizer", "scipy.optimize", "numba")
_FIRST_TRAINING_STAGE = 4


class Experiment:
    """The `stages` of the pipeline for one DATA and one EXP."""

    def __init__(
        self,
        data: Path,
        exp: Path,
        settings: RunSettings,
        corpus: CorpusPreparation | None,
        stages: range,
        get_defaults: Callable[[str], Mapping[str, object]],
    ) -> None:
        """`get_defaults` returns the default value of each option of an sslkd command, given the command's name."""
        self._get_defaults = get_defaults
        self.data, self.exp = Path(os.path.abspath(data)), Path(os.path.abspath(exp))
        self.settings, self.stages = settings, stages
        self._preparation_steps = [self._add_defaults(corpus.create_step(self.data))] if corpus and 0 in stages else []
        self._is_transcribed = bool(corpus and corpus.transcribed)
        if not stages:
            raise UserError(f"--stage {stages.start} is after --stop-stage {stages.stop - 1}")
        if "\n" in f"{self.data}{self.exp}":
            raise UserError("the path of --data or --exp contains a newline, which an scp file cannot store")
        if any(self.exp.resolve().is_relative_to((self.data / name).resolve()) for name in SET_NAMES):
            raise UserError(
                f"{self.exp}: is inside a data directory, and those are never written to; choose another --exp"
            )

    def _add_defaults(self, step: Step) -> Step:
        settings = {**self._get_defaults(str(step.command[0])), **step.settings}
        needs_preload = step.stage >= _FIRST_TRAINING_STAGE and not step.is_summary
        return replace(step, settings=settings, needs_preload=needs_preload)

    def _create_pipeline(self, is_prepared: bool = True) -> Pipeline:
        pipeline = Pipeline(self.data, self.exp, self.settings, is_prepared, self._is_transcribed and not is_prepared)
        if is_prepared:
            check_word_data(pipeline)
            for name in self.settings.methods:
                load_planner(name).check_data(pipeline)
        return pipeline

    def _plan_steps(self, pipeline: Pipeline) -> list[Step]:
        """Return the steps of stages 1 to 7 in execution order, without the report."""
        steps = pipeline.plan_shared_steps()
        for budget in self.settings.budgets:
            steps += pipeline.plan_budget_steps(budget, self.settings.methods)
        steps += pipeline.plan_oracle_steps()
        unique_steps = {step.name: step for step in steps}  # methods and budgets share steps
        return sorted(map(self._add_defaults, unique_steps.values()), key=lambda step: step.stage)

    def format_script(self) -> Iterator[str]:
        """Yield the lines of a shell script that runs every command of the selected stages."""
        pipeline = self._create_pipeline(is_prepared=not self._preparation_steps or (self.data / "train").is_dir())
        steps = self._plan_steps(pipeline)
        report_step = RunHistory(pipeline, steps, self._add_defaults).plan_report(includes_skipped_steps=True)
        steps = [*self._preparation_steps, *steps, report_step]
        for stage in self.stages:
            selected_steps = [step for step in steps if step.stage == stage]
            yield from [f"# stage {stage}: {STAGES[stage].title}"] if selected_steps else []
            for step in selected_steps:
                commands = step.build_commands(self.settings.nj)
                if step.sharding:
                    commands.append(step.sharding.build_merge_command(self.settings.nj))
                condition = f"[ ! -s {shlex.quote(str(step.guard))} ] || " if step.guard else ""
                yield from (condition + shlex.join(["sslkd", *command]) for command in commands)

    def format_usage(self) -> list[str]:
        """Return the lines that say how to use the models of a finished run."""
        pipeline = self._create_pipeline()
        return [line for name in self.settings.methods for line in load_planner(name).format_usage(pipeline)]

    @property
    def aligns_word_transcripts(self) -> bool:
        """Whether DATA exists, and its training set has transcripts that may be words, but no frame labels."""
        is_prepared = not self._preparation_steps
        return is_prepared and self.settings.units != "phones" and "train" in self._create_pipeline().sets_to_align

    def run(self) -> None:
        """Lock EXP, and run the steps of the selected stages that are out of date."""
        self._check_queue_programs()
        if not self._preparation_steps:
            self._plan_steps(self._create_pipeline())  # reject an invalid --data before EXP is created
        with _lock_experiment(self.exp):
            job_manager = JobManager(self.exp / "log", PRELOAD_MODULES)
            job_manager.terminate_all_jobs()
            scheduler = Scheduler(self.exp, job_manager, self.settings.nj, self.settings.cmd, self.settings.train_cmd)
            scheduler.run(self._preparation_steps)
            if self.stages.stop > 1:
                self._run_stages(scheduler)

    def _run_stages(self, scheduler: Scheduler) -> None:
        pipeline = self._create_pipeline()
        steps = self._plan_steps(pipeline)
        selected_steps = [step for step in steps if step.stage in self.stages]
        report_step = pipeline.plan_report(steps, self.settings.selftrain.audio)
        includes_report = report_step.stage in self.stages
        self._check_earlier_stages(steps, [*selected_steps, report_step] if includes_report else selected_steps)
        protect_outputs(selected_steps, steps, self.exp)
        settings_text = yaml.safe_dump(asdict(self.settings), sort_keys=False, allow_unicode=True)
        write_lines(self.exp / "log/settings.yaml", [settings_text.rstrip()])
        self._print_plan(pipeline, list_outdated_steps(selected_steps, self.exp))
        scheduler.run(selected_steps)
        if not includes_report:
            return
        # Earlier results are checked only now, because this run may have replaced files that they depend on.
        history = RunHistory(pipeline, steps, self._add_defaults)
        for budget, method, _ in history.stale_records:
            print_status(
                f"the earlier results of {method} at budget {budget} are out of date, and are left out of the report"
            )
        history.write_records()
        scheduler.run([history.plan_report()])

    def _print_plan(self, pipeline: Pipeline, steps: Sequence[Step]) -> None:
        if not steps:
            return
        from sslkd.recipes.estimate import format_plan  # which imports the audio libraries

        with suppress(UserError, OSError, KeyError):  # stage 1 reports all the faults of DATA, with their lines
            for line in format_plan(pipeline, steps):
                print_status(line)

    def _check_queue_programs(self) -> None:
        for queue in filter(None, (self.settings.cmd, self.settings.train_cmd)):
            try:
                program = shlex.split(queue)[0]
            except ValueError as error:
                raise UserError(f"--cmd {queue}: {error}") from None
            if not shutil.which(program):
                raise UserError(f"--cmd {queue}: {program} is not an executable on the PATH; source your path.sh first")

    def _check_earlier_stages(self, steps: Sequence[Step], selected_steps: Sequence[Step]) -> None:
        for step in collect_dependencies(selected_steps, [step for step in steps if step.stage < self.stages.start]):
            if not step.outputs or step.is_skipped or step.is_current(self.exp):
                continue
            if not step.outputs[0].exists():
                raise UserError(
                    f"{step.outputs[0]}: is missing; run stage {step.stage} first, with --stage {step.stage}"
                )
            reason = f"the step '{step.name}' ran with other settings or inputs, or its outputs were modified"
            raise UserError(f"{step.outputs[0]}: {reason}; run from --stage {step.stage}")


@contextmanager
def _lock_experiment(exp: Path) -> Iterator[None]:
    exp.mkdir(parents=True, exist_ok=True)
    with open(exp / ".lock", "ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"{exp}: another run is using it; wait for that one, or choose another --exp") from None
        yield
