providers:
  - {id: openai:chat:both, config: {stream: false, retryDelay: 3}}
  - {id: openai:chat:one, prompts: [short]}
  - id: openai:chat:o3-mini
    prompts: [lo*]
    config: {temperature: 0.3, max_tokens: 50, reasoning: {effort: low}}
  - id: openai:chat:gpt-6-luna
    prompts: [short]
    config: {temperature: 0.3, top_p: 0.5, max_tokens: 50, max_completion_tokens: 70}
  - {id: 'anthropic:messages:claude-sonnet-5', prompts: [short], config: {temperature: 0.3, max_tokens: 50}}
prompts:
  - {label: short, raw: 'Say: {{word}}{{suffix}}'}
  - {label: long, raw: '{% if tone %}{{tone}} {% endif %}{{sizes}} {{user.name}} Say: {{word}}'}
passRateThreshold: 0.5
evaluateOptions: {cache: false}
defaultTest:
  vars: {sizes: [1, 2]}
tests:
  - vars: {case: no check, word: free}
  - vars: {case: threshold, word: any}
    threshold: 0
    assert: [{type: equals, value: other}]
  - vars: {case: nested, word: '{{stem}}ing', stem: walk}
    assert: [{type: equals, value: walking}]
  - vars: {case: default grader, word: GOOD}
    assert: [{type: llm-rubric, value: Is fine, threshold: 0.8}]
  - vars: {case: low score, word: poor}
    assert: [{type: llm-rubric, value: Is fine, threshold: 0.8}]
scenarios:
  - config:
      - vars: {word: hola, tone: Warm}
      - vars: {word: hej}
        assert: [{type: contains, value: j}]
    tests:
      - vars: {case: first}
        assert: [{type: equals, value: '{{word}}'}]
      - vars: {case: second, word: own}
        assert: [{type: starts-with, value: o}]
