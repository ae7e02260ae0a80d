"""The study of results/README.md: its searches, its runs, and its tables and figures."""
