description: d
env: {TEAM: a}
prompts: ["{{ q | upper }} {{ list | dump }}", {id: p, label: p, raw: "{% if n > 1 %}{{ q }}{% endif %}"}]
providers:
  - echo
  - {id: "openai:chat:a", label: m, config: {temperature: 0, max_tokens: 9, apiBaseUrl: "http://127.0.0.1:9/v1"}}
  - id: http
    config: {url: "http://127.0.0.1:9/", method: POST, headers: {a: "{{ env.TEAM }}"}, body: {q: "{{ prompt }}"}, transformResponse: json.text}
evaluateOptions: {repeat: 2, maxConcurrency: 2}
assertionTemplates: {short: {type: regex, value: '^\w{1,9}$'}}
defaultTest: {vars: {n: 2, list: {a: 1}}, options: {provider: "openai:judge"}, assert: [{$ref: "#/assertionTemplates/short"}]}
tests:
  - {description: one, vars: {q: [a, b]}, threshold: 0.5, metadata: {topic: t}, assert: [{type: icontains, value: a, weight: 2, metric: m}]}
  - vars: {q: c}
    assert:
      - {type: contains-all, value: "a,b"}
      - {type: not-equals, value: "{{ q }}"}
      - {type: is-json, value: {type: object}}
      - {type: levenshtein, value: a, threshold: 2}
      - {type: latency, threshold: 100}
      - {type: llm-rubric, value: Polite.}
