"""Result tables, plots and summaries."""
