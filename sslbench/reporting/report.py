"""The HTML report."""

from sslbench.reporting import plots
from sslbench.reporting.grid import lay_out
from sslbench.reporting.pages import render_page
from sslbench.reporting.panels import spanning_headings, take_out_dataset
from sslbench.reporting.protocols import describe, short_hash
from sslbench.reporting.ranking import head_to_head
from sslbench.reporting.table import Table

# The matrix grows with the square of the models, and is unreadable long before it is slow.
_MOST_IN_MATRIX = 40


def to_html(table: Table) -> str:
    grid = lay_out(table)
    dataset = take_out_dataset(grid)
    return render_page(
        "report.html",
        table=table,
        grid=grid,
        dataset=dataset,
        spanning_headings=spanning_headings(grid)[: 1 if dataset else 2],
        place={row: place for place, row in enumerate(table.rows)},
        score_plots=plots.interval_plots(table, of_differences=False),
        difference_plots=plots.interval_plots(table, of_differences=True),
        sweep_plots=plots.sweep_plots(table),
        training_plots=plots.training_plots(table),
        matrix_rows=table.rows[:_MOST_IN_MATRIX],
        matrix=head_to_head(table.columns, table.rows, _MOST_IN_MATRIX),
        describe=describe,
        short_hash=short_hash,
    )
