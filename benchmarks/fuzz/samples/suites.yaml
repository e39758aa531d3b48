suite: s
repeat: 2
seed: 1
max_cost: 1.5
grader: "openai:judge"
splits: {}
providers:
  - {id: m, type: openai, model: a, base_url: "http://127.0.0.1:9/v1", temperature: 0.5, headers: {x-team: "${TEAM:-a}"}}
  - {id: h, type: http, url: "http://127.0.0.1:9/?q={{ q }}", body: {q: "{{ prompt }}"}, output: "data[0].text"}
prompts: ["{{ q }}", {id: chat, messages: [{role: system, content: Be brief.}, {role: user, content: "{{ q }}"}]}]
defaults: {vars: {tone: dry}, assert: [{type: contains, value: "{{ want }}", weight: 2}], threshold: 0.5}
tests:
  - {id: a, tags: [t], cluster: c, split: dev, must_pass: 1 of 2, vars: {q: one, want: "1"}}
  - {description: Two, split: dev, vars: {q: [two], want: "2"}, turns: [{user: "Again, {{ q }}", assert: [{type: is-json}]}]}
---
providers: ["anthropic:a"]
grader: "openai:judge"
tools: [{name: look, description: Looks., parameters: {type: object}, result: "{{ input }}"}]
tests:
  - vars: {input: one}
    tool_results: {look: found}
    assert:
      - {type: equals, value: {a: [1]}}
      - {type: not-regex, value: "a{2,3}(b|c)+"}
      - {type: number, value: "1,200.5"}
      - {type: length, min: 1, max: 9}
      - {type: contains-any, value: [a, b]}
      - {type: expression, value: "output | length < 80"}
      - {type: llm-rubric, value: Polite.}
      - {type: is-json, schema: {type: object, properties: {a: {$ref: "#/$defs/a"}}, $defs: {a: {pattern: "^a"}}}}
