"""The `output` and `context` that promptfoo gives to the code of a check, and transforms of `output`."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from errorbar.checks.base import CheckError
from errorbar.records.exchange import Answer
from errorbar.templates import format_as_text
lazy from errorbar.processes.transforms import OutputTransform


def get_output_value(answer: Answer) -> Any:
    """Return the text of `answer`, or the data that it encodes if the provider returned data."""
    if answer.scores.get("output_is_data"):
        with contextlib.suppress(ValueError):
            return json.loads(answer.text)
    return answer.text


async def apply_transforms(
    transforms: Sequence[OutputTransform], answer: Answer, results: dict[tuple[str, ...], Answer]
) -> Answer:
    """Return `answer` after `transforms`. `results` caches each step, for checks that share it."""
    sources: tuple[str, ...] = ()
    for transform in transforms:
        if (sources := (*sources, transform.source)) not in results:
            prompt = build_check_context(answer)["prompt"]
            context = {
                "vars": answer.vars,
                "prompt": {"raw": prompt, "label": prompt},
                "metadata": answer.metadata,
            }
            try:
                value = await transform.apply(get_output_value(answer), context)
            except ValueError as error:
                raise CheckError(str(error)) from None
            scores = answer.scores | {"output_is_data": int(not isinstance(value, str))}
            results[sources] = replace(answer, text=format_as_text(value), scores=scores)
        answer = results[sources]
    return answer


def build_check_context(answer: Answer) -> dict[str, Any]:
    response = {"output": get_output_value(answer), "metadata": answer.metadata, "cost": answer.cost_usd}
    if usage := answer.usage:
        counts = {"prompt": usage.input_tokens, "completion": usage.output_tokens}
        response["tokenUsage"] = counts | {"total": sum(filter(None, counts.values()))}
    prompt = answer.prompt
    if [message.role for message in answer.messages] not in ([], ["user"]):
        messages = [{"role": message.role, "content": message.content} for message in answer.messages]
        prompt = json.dumps(messages, indent=2, ensure_ascii=False)
    return {
        "prompt": prompt,
        "vars": answer.vars,
        "test": {"vars": answer.vars},
        "metadata": answer.metadata,
        "providerResponse": response,
    }
