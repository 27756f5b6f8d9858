# Settings for Iban; see "Settings" in docs/pipeline.md. They override the preset, and run.sh's options override them.
# The corpus has plain transcripts. For ten minutes of them and a pretrained teacher, add:
# budgets: [10m]
# teacher_encoder: openai/whisper-base
methods: [ctc]
