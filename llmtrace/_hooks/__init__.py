"""Where llmtrace attaches to other libraries."""
