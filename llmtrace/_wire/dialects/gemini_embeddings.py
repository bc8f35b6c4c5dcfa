"""Google's embeddings: embedContent and its batch form, and Vertex's predict."""

from msgspec import Raw

from llmtrace._wire.decoding import Bytes, Shape, decoder, total
from llmtrace._wire.dialects.gemini import Usage
from llmtrace._wire.dialects.paths import google_model, is_vertex
from llmtrace._wire.reply import Reply
from llmtrace._wire.request import Dialect, ModelRequest, describe


class _Statistics(Shape):
    token_count: int | None = None


class _Embedding(Shape):
    statistics: _Statistics | None = None


class _Prediction(Shape):
    embeddings: _Embedding | None = None


class _Body(Shape, rename="camel"):
    embedding: Raw = Raw()
    embeddings: Raw = Raw()
    predictions: list[_Prediction] | None = None
    usage_metadata: Usage | None = None
    error: object = None


_decode_body = decoder(_Body)


def recognise(host: str, path: str, body: bytes) -> ModelRequest | None:
    model, method = google_model(path)
    if method == "predict":  # which also serves images, and anything that a user has deployed
        is_embedding = "/publishers/google/" in path and "embedding" in model
        return describe(PREDICT, host, body, model) if is_embedding else None
    return describe(VERTEX if is_vertex(path) else DIRECT, host, body, model) if model else None


def read(reply: Reply, data: Bytes) -> bool:
    body = _decode_body(data)
    if body.error:
        reply.fail(body.error)
    elif body.predictions is not None:
        embeddings = [each.embeddings for each in body.predictions if each.embeddings]
        reply.usage(total(*[each.statistics.token_count for each in embeddings if each.statistics]))
    elif not (body.embedding or body.embeddings):
        return False
    if body.usage_metadata:
        reply.usage(body.usage_metadata.prompt_token_count)
    return True


DIRECT = Dialect("gemini.embeddings", "embeddings", "gcp.gemini", read, vectors=True)
VERTEX = Dialect("gemini.embeddings.vertex", "embeddings", "gcp.vertex_ai", read, vectors=True)
# Its token counts lie among the vectors, so the whole reply is read.
PREDICT = Dialect("vertex.predict", "embeddings", "gcp.vertex_ai", read)
