"""Stages 4 to 7 of the cohort language model, on the seed recogniser's lattices."""

from collections.abc import Iterator

from sslkd.config import format_flags
from sslkd.lm.options import CohortOptions
from sslkd.recipes.word_recognition import SEED_SYSTEM, WordRecognitionMethod
from sslkd.workflow.step import Step


class CohortMethod(WordRecognitionMethod):
    """Plans the cohort language model, and the n-gram baseline that it is compared with."""

    def plan_steps(self) -> Iterator[Step]:
        """Yield the steps that find cohorts in unlabelled audio, train the model on text, and rescore lattices."""
        directory = self.trial.directory / "cohorts"
        cohorts, model = directory / "cohorts.txt", directory / "cohort.npz"
        scales = self.trial.directory / SEED_SYSTEM / "scales.json"
        text_step = self.plan_text_filtering()
        dump_step, decoding_step = self.plan_transcription(5, "cohorts", SEED_SYSTEM, directory)
        text, lattices = text_step.outputs[0], decoding_step.outputs[0]
        yield text_step
        yield from self.plan_seed_steps()
        yield from (self.plan_audio_sampling(5, "cohorts", directory), dump_step, decoding_step)

        search_options = CohortOptions(self.settings.cohort.threshold)
        flags = [*format_flags(search_options, CohortOptions()), f"--config={scales}"]
        command = ["find-cohorts", *flags, f"scp:{lattices}", cohorts]
        yield self.create_step(6, "cohorts", command, [scales, lattices], cohorts)
        command = ["train-cohort-lm", *format_flags(self.settings.cohort, search_options), text, cohorts, model]
        yield self.create_step(6, "cohorts.lm", command, [text, cohorts], model)

        flags, inputs = self.get_word_set_arguments(self.get_evaluation_lattices(SEED_SYSTEM))
        for system, models in (("ngram", []), ("cohort-lm", [model])):
            output = self.trial.directory / system
            model_flags = [f"--cohort-lm={path}" for path in models]
            command = ["rescore-words", *flags, f"--config={scales}", *model_flags, self.arpa_path, output]
            yield self.create_step(7, system, command, [*inputs, scales, self.arpa_path, *models], output / "wer.json")
