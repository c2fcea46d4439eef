"""The HTTP API and the review page. It needs the `serve` extra."""
