"""The reports of `health` and `drift` as text: for terminals, Markdown, Prometheus and browsers. No I/O."""
