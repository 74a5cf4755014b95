"""Adds up the outcomes of the draws, also across pytest-xdist's workers."""

from collections import Counter


def pytest_terminal_summary(terminalreporter):
    totals = Counter()
    for status in ("passed", "failed"):
        for report in terminalreporter.getreports(status):
            totals.update(dict(report.user_properties).get("draws", {}))
    if totals:
        terminalreporter.write_line(
            f"{sum(totals.values())} draws: {totals['compared']} compared, "
            f"{totals['refused']} refused as predicted, {totals['wrong']} wrong"
        )
