suite: frozen
seed: 7
providers:
  - {id: model, type: openai, model: small, base_url: "http://127.0.0.1:18765/v1", max_tokens: 20}
  - {id: code, type: python, function: "bot.py:answer", version: "1"}
prompts: ["Answer: {{ question }}"]
grader: {type: openai, model: judge, base_url: "http://127.0.0.1:18765/v1"}
defaults:
  assert: [{type: contains, value: "yes"}]
tests:
  - {id: plain, vars: {question: "Café?"}, tags: [food], cluster: shop}
  - {id: unstable, vars: {question: "Sometimes?"}, cluster: shop}
  - {id: judged, vars: {question: "Polite?"}, assert: [{type: llm-rubric, value: "Is polite"}]}
  - {id: scored, vars: {question: "Close?"}, assert: [{type: python, function: "bot.py:partly"}]}
  - {id: held, vars: {question: "Unseen?"}, split: holdout}
