"""Stages 4 to 7 of LDA, HLDA and semi-supervised HLDA, each scored by its Gaussians."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from sslkd.config import extract_options, format_flags
from sslkd.recipes.layout import join_paths
from sslkd.recipes.method import Method
from sslkd.recipes.word_recognition import SEED_SYSTEM
from sslkd.transform.options import HLDA_FILES, EstimateOptions, StatisticsOptions
from sslkd.workflow.step import Step


class HldaMethod(Method):
    """Plans the three transforms. Statistics and posteriors are stored in TRIAL/transforms."""

    def plan_steps(self) -> Iterator[Step]:
        """Yield the steps that estimate and score each transform."""
        feats, ali = join_paths(self.trial.labelled_directory, "feats.scp", "ali.scp")
        flags = format_flags(extract_options(self.settings.hlda, StatisticsOptions), StatisticsOptions())
        command = ["acc-hlda-stats", *flags, f"--ali=scp:{ali}", f"scp:{feats}"]
        yield self.create_table_step(4, "transforms", "labelled", command, [feats, ali])
        yield self._plan_estimation(4, "lda", iterations=0)
        yield self._plan_estimation(4, "hlda")
        yield from self._plan_semi_supervised_passes()
        # With Gaussians from the labelled data alone, any remaining gain is due to the transform.
        model = self.trial.directory / "semi-hlda"
        yield self._plan_estimation(
            6, "semi-hlda-transform", [f"--transform-of={model}"], join_paths(model, *HLDA_FILES)
        )
        for system in ("lda", "hlda", "semi-hlda", "semi-hlda-transform"):
            yield from self._plan_scoring(system)

    def _plan_semi_supervised_passes(self) -> Iterator[Step]:
        options, directory = self.settings.hlda, self.trial.directory
        sampling_step = self.plan_audio_sampling(5, "transforms", directory / "transforms")
        yield sampling_step
        feats, posteriors = sampling_step.outputs[0], list[Path]()
        if options.labels == "network":
            dump_step = self.plan_posterior_dump(
                5, "transforms.post", SEED_SYSTEM, feats, directory / "transforms/post"
            )
            yield from (self.plan_training(4, SEED_SYSTEM, "baseline", self.settings.recogniser), dump_step)
            posteriors += dump_step.outputs
        systems = ["hlda", *(f"transforms/pass-{number}" for number in range(1, options.passes)), "semi-hlda"]
        for number, (previous_system, system) in enumerate(pairwise(systems), 1):
            model, name = directory / previous_system, f"unlabelled-{number}"
            flags = [f"--hlda={model}", *(f"--posteriors=scp:{path}" for path in posteriors)]
            command = ["acc-hlda-stats", *flags, f"scp:{feats}"]
            inputs = [*join_paths(model, *HLDA_FILES), feats, *posteriors]
            output = directory / "transforms" / name
            step = self.create_sharded_step(6, f"transforms.{name}", command, inputs, output, "stats")
            yield step
            yield self._plan_estimation(6, system, [f"--unlabelled=scp:{step.outputs[0]}"], step.outputs)

    def _plan_scoring(self, system: str) -> list[Step]:
        model, steps = self.trial.directory / system, []
        for set_name, set_directory in self.trial.evaluation_sets.items():
            feats = set_directory / "feats.scp"
            command, inputs = ["classify-frames", model, f"scp:{feats}"], [*join_paths(model, *HLDA_FILES), feats]
            steps.append(self.create_table_step(7, "transforms", f"{system}.{set_name}", command, inputs))
        return [*steps, self.plan_evaluation(system, [step.outputs[0] for step in steps])]

    def _plan_estimation(
        self, stage: int, system: str, flags: Sequence[str] = (), inputs: Sequence[Path] = (), **overrides: Any
    ) -> Step:
        output, statistics = join_paths(self.trial.directory, system, "transforms/labelled.scp")
        dev_directory = self.trial.evaluation_sets["dev"]
        options = replace(extract_options(self.settings.hlda, EstimateOptions), **overrides)
        flags = [*format_flags(options, EstimateOptions()), *flags, f"--dev={dev_directory}"]
        command = ["estimate-hlda", *flags, f"scp:{statistics}", output]
        inputs = [statistics, *join_paths(dev_directory, "feats.scp", "ali.scp"), *inputs]
        return self.create_step(stage, system.replace("/", "."), command, inputs, *join_paths(output, *HLDA_FILES))
