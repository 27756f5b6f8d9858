"""Input and output: Kaldi specifiers and tables, audio, text files and atomic writes."""
