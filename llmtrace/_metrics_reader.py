"""Reads llmtrace's counters and histograms back, from Prometheus or from a /metrics page.

It uses urllib, because llmtrace patches httpx and must not trace itself.
"""

import time
from base64 import b64encode
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from http.client import HTTPException, InvalidURL
from itertools import accumulate
from math import inf
from typing import Literal
from urllib.error import HTTPError, URLError
from urllib.parse import unquote, urlencode, urlsplit
from urllib.request import Request, urlopen

import msgspec
from prometheus_client.parser import text_string_to_metric_families

MAX_REPLY_BYTES = 32 << 20
# Nothing that llmtrace publishes is larger, and sums and products of such values stay finite.
MAX_VALUE = 1e18

Key = tuple[str, ...]
_Sample = tuple[Mapping[str, str], float]


class ReadError(Exception):
    """The metrics could not be read. The message says why, and quotes no password."""


class WrongReply(ReadError):
    """A server answered, but not with what was asked for."""


class Buckets:
    """A histogram, from the cumulative count at each upper bound."""

    def __init__(self, cumulative: Mapping[float, float]) -> None:
        self._bounds = sorted(cumulative)
        # Prometheus extrapolates each bucket on its own, which can put the counts out of order.
        self._counts = list(accumulate((cumulative[bound] for bound in self._bounds), max))
        self.count = self._counts[-1]

    def quantile(self, share: float) -> float:
        """Interpolated within its bucket, as Prometheus's histogram_quantile does it."""
        rank = share * self.count
        index = bisect_left(self._counts, rank)
        low, below = (self._bounds[index - 1], self._counts[index - 1]) if index else (0.0, 0.0)
        if self._bounds[index] == inf:
            return low
        return low + (self._bounds[index] - low) * (rank - below) / (self._counts[index] - below)

    def bound_above(self, share: float) -> float:
        """The upper edge of the bucket that holds this quantile, or else the last finite edge."""
        index = bisect_left(self._counts, share * self.count)
        return self._bounds[index] if self._bounds[index] < inf else self.quantile(share)


class Source:
    """Somewhere that has llmtrace's metrics. A missing label reads as empty."""

    def _samples(self, name: str, labels: Key) -> Iterable[_Sample]:
        raise NotImplementedError

    def totals(self, name: str, *labels: str) -> dict[Key, float]:
        """A counter, summed for each combination of `labels`."""
        totals: dict[Key, float] = defaultdict(float)
        for found, value in self._samples(name, labels):
            if not 0 <= value < MAX_VALUE:
                raise WrongReply(f"{name} has the value {value}, which is not a count")
            totals[tuple(found.get(label, "") for label in labels)] += value
        return dict(totals)

    def histograms(self, name: str, *labels: str) -> dict[Key, Buckets]:
        """A histogram, summed for each combination of `labels` that has any observations."""
        counts: dict[Key, dict[float, float]] = defaultdict(lambda: defaultdict(float))
        for (*key, bound), count in self.totals(f"{name}_bucket", *labels, "le").items():
            counts[tuple(key)][_bucket_bound(name, bound)] += count
        if any(inf not in buckets or len(buckets) < 2 for buckets in counts.values()):
            raise WrongReply(f"{name} lacks some of its buckets")
        histograms = {key: Buckets(buckets) for key, buckets in counts.items()}
        return {key: buckets for key, buckets in histograms.items() if buckets.count >= 0.5}


class _Series(msgspec.Struct):
    metric: dict[str, str]
    value: tuple[float, float]


class _Vector(msgspec.Struct):
    result: list[_Series]


class _Answer(msgspec.Struct):
    status: Literal["success"]
    data: _Vector


class Prometheus(Source):
    """What a Prometheus server saw during the last `window`, such as "1h"."""

    def __init__(self, url: str, window: str, timeout: float) -> None:
        self._url, self._window, self._timeout = url, window, timeout

    def _samples(self, name: str, labels: Key) -> Iterable[_Sample]:
        window = self._window
        # increase() misses what a series held at its first scrape, so young ones count in full.
        grown = f"increase({name}[{window}]) and {name} offset {window}"
        query = f"sum by ({', '.join(labels)}) (({grown}) or max_over_time({name}[{window}]))"
        body = _get(self._url, self._timeout, "/api/v1/query", urlencode({"query": query}))
        try:
            answer = msgspec.json.decode(body, type=_Answer, strict=False)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise WrongReply("the reply is not a Prometheus query result") from None
        return [(series.metric, series.value[1]) for series in answer.data.result]


class MetricsPage(Source):
    """What one service has counted since it started."""

    def __init__(self, url: str, timeout: float) -> None:
        self._lines = _get(url, timeout).decode(errors="replace").split("\n")
        if not any(line.startswith(("# TYPE ", "llmtrace_")) for line in self._lines):
            raise WrongReply("the reply is not a metrics page")

    def _samples(self, name: str, labels: Key) -> Iterable[_Sample]:
        # The parser is slow, and most of a page may be the application's own metrics.
        text = "\n".join(line for line in self._lines if line.startswith(f"{name}{{"))
        try:
            families = list(text_string_to_metric_families(text))
        except (ValueError, IndexError, OverflowError):
            raise WrongReply(f"the lines of {name} are malformed") from None
        return [(sample.labels, sample.value) for family in families for sample in family.samples]


def _bucket_bound(name: str, text: str) -> float:
    try:
        if 0 <= (bound := float(text)) < MAX_VALUE or bound == inf:
            return bound
    except ValueError:
        pass
    raise WrongReply(f"{name} has a bucket whose bound is not a number of seconds")


def _request(url: str, path: str, query: str) -> Request:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("not an HTTP URL")
    login, _, host = parts.netloc.rpartition("@")
    target = parts._replace(
        netloc=host,
        path=parts.path.rstrip("/") + path if path else parts.path,
        query="&".join(filter(None, (parts.query, query))),
    )
    request = Request(target.geturl())
    if login:
        secret = b64encode(unquote(login).encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {secret}")
    return request


def _get(url: str, timeout: float, path: str = "", query: str = "") -> bytes:
    deadline = time.monotonic() + timeout
    body = bytearray()
    try:
        with urlopen(_request(url, path, query), timeout=timeout) as response:
            # urllib's timeout restarts with each byte, so a trickle needs a deadline as well.
            while chunk := response.read1(1 << 16):
                body += chunk
                if len(body) > MAX_REPLY_BYTES:
                    raise ReadError(f"the reply is over the limit of {MAX_REPLY_BYTES >> 20} MiB")
                if time.monotonic() > deadline:
                    raise TimeoutError
            if response.length:
                raise ReadError("the reply broke off")
    except HTTPError as error:
        error.close()
        raise WrongReply(f"the server answered with status {error.code}") from None
    except TimeoutError:
        raise ReadError(f"no complete reply within {timeout:g} s") from None
    except URLError as error:
        raise ReadError(f"cannot connect: {error.reason}") from None
    except (ValueError, InvalidURL):
        raise ReadError("not a valid URL; it should look like http://HOST:PORT") from None
    except (OSError, HTTPException) as error:
        raise ReadError(f"the exchange failed: {type(error).__name__}") from None
    return bytes(body)
