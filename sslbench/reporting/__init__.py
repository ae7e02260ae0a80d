"""Result files, statistics and tables. Nothing here imports torch."""
