suite: capitals
repeat: 3

x-server: &server
  model: local
  max_tokens: 24
  temperature: 0.7

providers:
  - {<<: *server, id: chat, type: openai, base_url: "${LLAMA_URL:-http://127.0.0.1:8080}/v1"}
  - {<<: *server, id: responses, type: openai, api: responses, base_url: "${LLAMA_URL:-http://127.0.0.1:8080}/v1"}
  - {<<: *server, id: messages, type: anthropic, base_url: "${LLAMA_URL:-http://127.0.0.1:8080}"}

grader: {type: openai, model: local, base_url: "${LLAMA_URL:-http://127.0.0.1:8080}/v1", temperature: 0, max_tokens: 300}

prompts:
  - "What is the capital of {{ country }}? Answer in one sentence."

defaults:
  assert:
    - {type: icontains, value: "{{ capital }}"}

tests:
  - {id: france, vars: {country: France, capital: Paris}}
  - {id: italy, vars: {country: Italy, capital: Rome}}
  - {id: japan, vars: {country: Japan, capital: Tokyo}}
  - {id: egypt, vars: {country: Egypt, capital: Cairo}}
  - {id: peru, vars: {country: Peru, capital: Lima}}
  - id: spain
    vars: {country: Spain, capital: Madrid}
    assert:
      - {type: llm-rubric, value: "The answer names a city."}
