"""`gen_ai.provider.name` by host."""

import re
from functools import lru_cache

# Each also stands for its subdomains.
_DOMAINS = {
    "openai.com": "openai",
    "anthropic.com": "anthropic",
    "openai.azure.com": "azure.ai.openai",
    "cognitiveservices.azure.com": "azure.ai.openai",
    "api.cognitive.microsoft.com": "azure.ai.openai",
    "ai.azure.com": "azure.ai.inference",
    "generativelanguage.googleapis.com": "gcp.gemini",
    "cohere.ai": "cohere",
    "cohere.com": "cohere",
    "deepseek.com": "deepseek",
    "groq.com": "groq",
    "mistral.ai": "mistral",
    "moonshot.ai": "moonshot_ai",
    "moonshot.cn": "moonshot_ai",
    "ml.cloud.ibm.com": "ibm.watsonx.ai",
    "ollama.com": "ollama",
    "openrouter.ai": "openrouter",
    "perplexity.ai": "perplexity",
    "x.ai": "x_ai",
}
# These carry a region in the name.
_PATTERNS = {
    r"(.*\.)?bedrock[\w.-]*\.(amazonaws\.com|api\.aws)": "aws.bedrock",
    r"([\w-]+-)?aiplatform\.([\w.]+\.)?googleapis\.com": "gcp.vertex_ai",
}


@lru_cache(maxsize=256)
def provider_at(host: str) -> str | None:
    host = host.lower().rstrip(".")
    for domain, provider in _DOMAINS.items():
        if f".{host}".endswith(f".{domain}"):
            return provider
    if host.endswith((".amazonaws.com", ".api.aws", ".googleapis.com")):
        for pattern, provider in _PATTERNS.items():
            if re.fullmatch(pattern, host):
                return provider
    return None
