"""Stages 4 to 7 of the graph learners, for frames and for segments.

Dev and test each have a separate graph with the labelled data, so that tuning never sees the test set.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from sslkd.config import format_flags
from sslkd.hmm.options import GMM_FILES, FisherOptions
from sslkd.methods.propagation.options import LEARNERS, GraphOptions
from sslkd.models.options import MODEL_FILES
from sslkd.recipes.layout import join_paths
from sslkd.recipes.method import Method, plan_gmm_training
from sslkd.workflow.step import Step


class PropagationMethod(Method):
    """Plans graph construction and propagation. `kind` is both a directory of the trial and a prefix of step names."""

    def plan_teacher_smoothing(self, train_posteriors: Path) -> list[Step]:
        """Return the steps that apply pMP to the teacher's `train_posteriors`. The last writes the targets."""
        labelled_step = self._plan_posteriors("smoothed", "teacher", "labelled", self.trial.labelled_directory)
        dev_step = self._plan_posteriors("smoothed", "teacher", "dev", self.trial.evaluation_sets["dev"])
        graph_steps = {
            "dev": self._plan_graph("smoothed", "dev", [*labelled_step.outputs, *dev_step.outputs]),
            "train": self._plan_graph("smoothed", "train", [train_posteriors]),
        }
        learner_steps = self._plan_learner("smoothed", "pmp", graph_steps, ["train"])
        return [labelled_step, dev_step, *graph_steps.values(), *learner_steps]

    def _plan_posteriors(self, kind: str, system: str, set_name: str, set_directory: Path) -> Step:
        model, feats = self.trial.directory / system, set_directory / "feats.scp"
        command = ["dump-posteriors", *self.get_device_flags(system), model, f"scp:{feats}"]
        inputs = [*join_paths(model, *MODEL_FILES), feats]
        return self.request_gpu(self.create_table_step(5, kind, f"{system}.{set_name}", command, inputs), system)

    def _plan_graph(self, kind: str, set_name: str, posteriors: Sequence[Path], vectors: Sequence[Path] = ()) -> Step:
        ali = self.trial.labelled_directory / "ali.scp"
        output = self.trial.directory / kind / f"{set_name}.graph.npz"
        flags = format_flags(self.settings.graph, GraphOptions()) + [f"--vectors=scp:{path}" for path in vectors]
        command = ["make-graph", *flags, f"--ali=scp:{ali}", *(f"scp:{path}" for path in posteriors), output]
        return self.create_step(6, f"{kind}.{set_name}.graph", command, [ali, *posteriors, *vectors], output)

    def _plan_learner(
        self, kind: str, learner: str, graph_steps: dict[str, Step], set_names: Sequence[str]
    ) -> list[Step]:
        """Return the step that tunes `learner` on the dev graph, and one that propagates on each of `set_names`."""
        dev_graph, dev_ali = graph_steps["dev"].outputs[0], self.trial.evaluation_sets["dev"] / "ali.scp"
        config = self.trial.directory / kind / f"{learner}.json"
        flags = [f"--learner={learner}", *self.get_score_map_flags()]
        command = ["tune-graph", *flags, dev_graph, f"scp:{dev_ali}", config]
        inputs = [dev_graph, dev_ali, self.layout.score_map_path]
        steps = [self.create_step(6, f"{kind}.{learner}", command, inputs, config)]
        for set_name in set_names:
            graph = graph_steps[set_name].outputs[0]
            command = ["propagate", f"--learner={learner}", f"--config={config}", graph]
            steps.append(self.create_table_step(6, kind, f"{learner}.{set_name}", command, [config, graph]))
        return steps

    def _plan_all_learners(self, kind: str, system_prefix: str, graph_steps: dict[str, Step]) -> Iterator[Step]:
        yield from graph_steps.values()
        for learner in LEARNERS:
            steps = self._plan_learner(kind, learner, graph_steps, list(graph_steps))
            yield from steps
            yield self.plan_evaluation(system_prefix + learner, [step.outputs[0] for step in steps[1:]])


class FramePropagation(PropagationMethod):
    """Plans the learners on graphs whose nodes are frames."""

    def plan_steps(self) -> Iterator[Step]:
        """Yield the steps of the MLP, the autoencoder, and the learners on the MLP's posteriors."""
        for system in ("mlp", "sssae"):
            yield self.plan_training(4, system, "baseline", self.settings.get_network_settings(system))
            yield self.plan_evaluation(system)
        labelled_step = self._plan_posteriors("frames", "mlp", "labelled", self.trial.labelled_directory)
        yield labelled_step
        graph_steps = {}
        for set_name, set_directory in self.trial.evaluation_sets.items():
            step = self._plan_posteriors("frames", "mlp", set_name, set_directory)
            yield step
            graph_steps[set_name] = self._plan_graph("frames", set_name, [*labelled_step.outputs, *step.outputs])
        yield from self._plan_all_learners("frames", "", graph_steps)


class SegmentPropagation(PropagationMethod):
    """Plans the learners on graphs whose nodes are phone segments."""

    def plan_steps(self) -> Iterator[Step]:
        """Yield the steps of the GMM-HMM, its Fisher vectors, and the learners on those."""
        trial = self.trial
        gmm, selection = join_paths(trial.directory / "segments", "gmm", "selection.npz")
        gmm_files = join_paths(gmm, *GMM_FILES)
        feats, ali = join_paths(trial.labelled_directory, "feats.scp", "ali.scp")
        yield plan_gmm_training(self.layout, 4, f"{trial.name}.segments.gmm", [f"--ali=scp:{ali}"], [ali], feats, gmm)
        flags = format_flags(self.settings.fisher, FisherOptions())
        command = ["select-fisher", *flags, gmm, f"scp:{feats}", f"scp:{ali}", selection]
        yield self.create_step(4, "segments.selection", command, [*gmm_files, feats, ali], selection)

        posteriors, vectors = {}, {}
        for name, directory in ({"labelled": trial.labelled_directory} | trial.evaluation_sets).items():
            feats, ali = join_paths(directory, "feats.scp", "ali.scp")
            arguments, inputs = [gmm, f"scp:{feats}", f"scp:{ali}"], [*gmm_files, feats, ali]
            hmm_step = self.create_table_step(5, "segments", f"hmm.{name}", ["classify-segments", *arguments], inputs)
            command = ["compute-fisher", *arguments, selection]
            fisher_step = self.create_table_step(5, "segments", f"fisher.{name}", command, [*inputs, selection])
            yield from (hmm_step, fisher_step)
            posteriors[name], vectors[name] = hmm_step.outputs[0], fisher_step.outputs[0]
        yield self.plan_evaluation("hmm", [posteriors[name] for name in trial.evaluation_sets])
        graph_steps = {
            name: self._plan_graph(
                "segments", name, [posteriors["labelled"], posteriors[name]], [vectors["labelled"], vectors[name]]
            )
            for name in trial.evaluation_sets
        }
        yield from self._plan_all_learners("segments", "segment-", graph_steps)
