"""`diagnose`, and the HTML report. Plotly is imported only when a report is written."""

from ebr_lightning.report.diagnose import diagnose
from ebr_lightning.report.write import write_report

__all__ = ["diagnose", "write_report"]
