"""The ``sweep`` command: a grid of runs, trained and evaluated."""
