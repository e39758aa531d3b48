suite: support

# The system under test. Replace the stand-in with one of the lines under it.
providers:
  - {id: bot, type: python, function: "bot.py:answer"}
  # - {id: bot, type: openai, model: my-model}  # reads OPENAI_API_KEY
  # - {id: bot, type: anthropic, model: my-model}  # reads ANTHROPIC_API_KEY
  # - {id: bot, type: openai, model: my-model, base_url: "http://127.0.0.1:8080/v1", max_tokens: 200}
  # - {id: bot, type: http, url: "http://127.0.0.1:3000/ask", body: {q: "{{ prompt }}"}, output: answer}

# Each row is a case, and each column fills the {{ name }} that matches it.
tests: file://cases.csv

prompts:
  - "Answer briefly: {{ question }}"

# The checks that every answer must pass.
defaults:
  assert:
    - {type: icontains, value: "{{ expected }}"}
    - {type: not-contains, value: "As an AI"}

gate:
  # A floor for every run. With no floor and no --against, one failed trial fails the run.
  min_pass_rate: 0.5
  # Block a change that more than doubles the cost. Where the cost is unknown, this limits tokens.
  max_cost_ratio: 2
