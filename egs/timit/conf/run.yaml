# Settings for TIMIT; see "Settings" in docs/pipeline.md. They override the preset, and run.sh's options override them.
# The defaults suit this corpus. For the published recipe, at its label budgets:
# preset: paper
# budgets: [1, 3, 5, 10, 20, 30, 50, 100]
