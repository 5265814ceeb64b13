"""Writes the reports of `health` and `drift` as text, for terminals, Markdown, Prometheus and browsers."""

# By the first character of a line.
DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}
