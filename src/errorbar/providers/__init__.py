"""The registry of provider types, and the public API for writing a provider."""

from errorbar.provider_errors import ProviderError, ProviderErrorKind
from errorbar.providers.base import Provider, TokenPrice, VersionFiles
from errorbar.registry import TypeRegistry

PROVIDERS: TypeRegistry[Provider] = TypeRegistry(
    "provider",
    {
        "openai": "errorbar.providers.openai:OpenAIProvider",
        "anthropic": "errorbar.providers.anthropic:AnthropicProvider",
        "gemini": "errorbar.providers.gemini:GeminiProvider",
        "vertex": "errorbar.providers.gemini:VertexProvider",
        "bedrock": "errorbar.providers.bedrock:BedrockProvider",
        "ollama": "errorbar.providers.ollama:OllamaProvider",
        "embeddings": "errorbar.providers.openai:EmbeddingsProvider",
        "http": "errorbar.providers.http:HttpProvider",
        "exec": "errorbar.providers.command:CommandProvider",
        "python": "errorbar.providers.python:PythonProvider",
        "promptfoo-echo": "errorbar.providers.promptfoo:PromptfooEchoProvider",
        "promptfoo-exec": "errorbar.providers.promptfoo:PromptfooExecProvider",
        "promptfoo-python": "errorbar.providers.promptfoo:PromptfooPythonProvider",
        "promptfoo-javascript": "errorbar.providers.promptfoo:PromptfooJavaScriptProvider",
        "promptfoo-prompt": "errorbar.providers.promptfoo_wrapper:PromptfooWrapperProvider",
    },
)

__all__ = ["PROVIDERS", "Provider", "ProviderError", "ProviderErrorKind", "TokenPrice", "VersionFiles"]
