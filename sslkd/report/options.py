"""The names of the files that the pipeline shares with the report."""

RUNS_FILE = "runs.json"
"""In EXP: a list of {"budget", "method", "settings"}, newest first."""
