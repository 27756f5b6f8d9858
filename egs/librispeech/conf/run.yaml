# Settings for LibriSpeech; see "Settings" in docs/pipeline.md. They override the preset, and run.sh's options override
# them. The defaults suit this corpus. To add self-training, and share the work among 20 jobs:
# methods: [distill, selftrain]
# nj: 20
