"""Stage 0: corpora into Kaldi data directories."""
