"""The workload in pydantic-evals. Its task calls the openai SDK directly, without an agent wrapper."""

import csv
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from openai import AsyncOpenAI
from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import Contains, Evaluator

client = AsyncOpenAI(base_url=sys.argv[1], api_key="none")


@dataclass
class RegexEvaluator(Evaluator):
    pattern: str

    def evaluate(self, ctx):
        return bool(re.search(self.pattern, ctx.output))


async def answer_question(question):
    messages = [{"role": "user", "content": f"Answer briefly: {question}"}]
    return (await client.chat.completions.create(model="mock", messages=messages)).choices[0].message.content


with Path("cases.csv").open(newline="") as file:
    cases = [Case(name=row["id"], inputs=row["question"]) for row in csv.DictReader(file)]
dataset = Dataset(name="peers", cases=cases, evaluators=[Contains("answer"), RegexEvaluator("[0-9]+")])
report = dataset.evaluate_sync(answer_question, max_concurrency=int(sys.argv[2]), progress=False)
print(sum(all(check.value for check in case.assertions.values()) for case in report.cases), "passed")
