"""The CPU time that llmtrace and its peers add to a call."""
