"""Select the grader and the embedder of a promptfoo config: those that it names, or promptfoo's defaults."""

from collections.abc import Iterable
from typing import Any

from errorbar.suite.cases import NEGATION_PREFIX
from errorbar.suite.promptfoo.checks import JUDGE_ROLES, TranslatedCheck
from errorbar.suite.promptfoo.nodes import ConfigNode, TranslationContext
from errorbar.suite.promptfoo.providers import WRAPPER_KEYS, translate_provider
from errorbar.suite.promptfoo.tests import PromptfooCase

_PROVIDER_KEY_BY_ROLE = {"grader": "text", "embedder": "embedding"}
_OPENAI_DEFAULTS = {"grader": "openai:chat:gpt-6-sol", "embedder": "openai:embedding:text-embedding-3-large"}
# The defaults of promptfoo 0.126, in its order of precedence.
_DEFAULTS_BY_KEY_VARIABLES = {
    ("OPENAI_API_KEY",): _OPENAI_DEFAULTS,
    ("AZURE_API_KEY", "AZURE_OPENAI_API_KEY"): {
        "grader": "azure:chat:{{ env.AZURE_OPENAI_DEPLOYMENT_NAME }}"
    },
    ("ANTHROPIC_API_KEY",): {"grader": "anthropic:messages:claude-sonnet-5"},
    ("GEMINI_API_KEY", "GOOGLE_API_KEY", "PALM_API_KEY"): {
        "grader": "google:gemini-3.8-flash",
        "embedder": "vertex:embedding:gemini-embedding-001",
    },
    ("MISTRAL_API_KEY",): {
        "grader": "mistral:mistral-large-latest",
        "embedder": "mistral:embedding:mistral-embed",
    },
    ("XAI_API_KEY",): {"grader": "xai:grok-4.3"},
}
_AZURE_DEPLOYMENT_VARIABLES = ("AZURE_DEPLOYMENT_NAME", "AZURE_OPENAI_DEPLOYMENT_NAME")


class JudgeCollector:
    """Collects the one grader and one embedder that a config's assertions name, and reports conflicts."""

    def __init__(self, fallback: ConfigNode) -> None:
        self._fallback = fallback
        self.selected: dict[str, tuple[dict[str, Any], ConfigNode]] = {}
        self.checks_without_judge: dict[str, ConfigNode] = {}
        """The first check for which promptfoo would use a default model, by judge role."""

    def add_checks(self, case: PromptfooCase, checks: Iterable[TranslatedCheck]) -> None:
        for native, check in checks:
            if role := JUDGE_ROLES.get(native["type"].removeprefix(NEGATION_PREFIX)):
                with check.context.collect_errors():
                    self._add_judge(
                        role, check["provider"] or case.options.get("provider") or self._fallback, check
                    )

    def _add_judge(self, role: str, provider_node: ConfigNode, check: ConfigNode) -> None:
        if isinstance(provider_node.value, dict) and provider_node.value.keys() & {
            *_PROVIDER_KEY_BY_ROLE.values()
        }:
            provider_node = provider_node[_PROVIDER_KEY_BY_ROLE[role]]
        if (
            provider_node
            and role in self.selected
            and self.selected[role][1].location == provider_node.location
        ):
            return
        settings = translate_judge(provider_node) if provider_node else None
        if settings is None or (settings["type"] == "embeddings") != (role == "embedder"):
            self.checks_without_judge.setdefault(role, check)
            return
        selected_settings, selected_node = self.selected.setdefault(role, (settings, provider_node))
        if selected_settings != settings:
            provider_node.report_error(
                f"a suite has one {role}, and this differs from the one at {selected_node.location}."
            )

    def select_default_judge(self, role: str) -> None:
        """Select the judge for the checks that name none, and add a notice that says which it is."""
        check = self.checks_without_judge[role]
        if role in self.selected:
            check.report_warning(
                f"the check names no {role}, so it gets the one at {self.selected[role][1].location}."
            )
            return
        variable, name = _find_default_judge(role, check.context)
        reason = f"when {variable} is set" if variable else "when no API key is set"
        if name.startswith("vertex:embedding:"):
            text = f"No {role} is named, and promptfoo's default {reason}, {name}, is not supported."
        else:
            node = check.replace_value(name)
            self.selected[role] = translate_judge(node), node
            text = f"No {role} is named, so it is {name}, promptfoo's default {reason}."
        check.context.add_notice(None, text, role)


def _find_default_judge(role: str, context: TranslationContext) -> tuple[str | None, str]:
    """Return the API key variable that determines promptfoo's default judge, and that judge's id."""
    has_azure_deployment = all(map(context.is_variable_set, _AZURE_DEPLOYMENT_VARIABLES))
    for variables, defaults in _DEFAULTS_BY_KEY_VARIABLES.items():
        variable = next(filter(context.is_variable_set, variables), None)
        if variable and (has_azure_deployment or not variable.startswith("AZURE")):
            return variable, (_OPENAI_DEFAULTS | defaults)[role]
    return None, _OPENAI_DEFAULTS[role]


def translate_judge(provider_node: ConfigNode) -> dict[str, Any]:
    is_data = provider_node.is_file_reference and provider_node.value.endswith((".yaml", ".yml", ".json"))
    settings = translate_provider(provider_node.load_file() if is_data else provider_node)
    if not settings.keys().isdisjoint(WRAPPER_KEYS):
        raise provider_node.make_error("a judge with a transform or tools is not supported.")
    return {key: value for key, value in settings.items() if key != "id"}
