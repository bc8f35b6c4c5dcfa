"""Puts `trace_id`, `span_id` and `request_id` on every standard-library log record."""

import logging
from collections.abc import Callable
from typing import Any

from opentelemetry.trace import get_current_span

from llmtrace._hooks.patches import patches
from llmtrace._scope import current_scope


def install() -> None:
    # Not a record factory: logging raises if `extra` names a field that the factory has set.
    patches.wrap(logging.Logger, "makeRecord", _with_ids)


def _with_ids(make_record: Callable[..., logging.LogRecord]) -> Callable[..., logging.LogRecord]:
    def make_record_with_ids(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        ids, fields = get_current_span().get_span_context(), vars(record)
        trace_id = f"{ids.trace_id:032x}" if ids.is_valid else ""
        fields.setdefault("trace_id", trace_id)
        fields.setdefault("span_id", f"{ids.span_id:016x}" if ids.is_valid else "")
        fields.setdefault("request_id", current_scope.get().request_id or trace_id)
        return record

    return make_record_with_ids
