"""Names the reason for an error object from its type and code. Its message is never read."""

from llmtrace._core.reasons import Reason, reason_for_status
from llmtrace._wire.decoding import name

# Parts of the providers' codes, in lower case and without underscores.
_FILTERED = ("contentfilter", "policyviolation", "biopolicy", "safety", "prohibitedcontent")
_LIMITED = ("ratelimit", "throttling", "resourceexhausted", "toomanyrequests", "quota")
_MISTAKEN = (
    *("invalid", "badrequest", "validation", "unsupported", "notfound", "precondition"),
    *("authentica", "permission", "accessdenied", "billing", "conflict", "mismatch"),
    *("contextlength", "toolarge", "toosmall", "imageparse", "emptyimage"),
)


def reason_for_error(error: object) -> Reason:
    if not isinstance(error, dict):
        return "server_error"
    codes = [error.get("code"), error.get("type"), error.get("status")]
    if isinstance(inner := error.get("innererror"), dict):  # Azure
        codes.append(inner.get("code"))
    words = " ".join(map(name, codes)).lower().replace("_", "")
    if any(part in words for part in _FILTERED):
        return "content_filter"
    for code in codes:
        if (status := _http_status(code)) is not None:
            # Inside a 200, a 408 is the gateway's wait for the model: no mistake of the caller's.
            return "server_error" if status == 408 else reason_for_status(status)
    if any(part in words for part in _LIMITED):
        return "rate_limited"
    return "client_error" if any(part in words for part in _MISTAKEN) else "server_error"


def _http_status(code: object) -> int | None:
    if isinstance(code, str) and len(code) == 3 and code.isdecimal():
        code = int(code)
    return code if isinstance(code, int) and 400 <= code < 600 else None
