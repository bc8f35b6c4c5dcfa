"""Spans, metrics, logs and recent traces, all made from the same frozen records."""
