providers: [openai:chat:small]
prompts: ["Say: {{size}} {{colour}}"]
evaluateOptions: {repeat: 2, maxConcurrency: 2}
sharing: false
assertionTemplates:
  red: {type: contains, value: red, weight: 3, metric: colour}
  big: {type: contains, value: big, metric: size}
defaultTest:
  vars: {size: [big, small], colour: [red, blue]}
tests:
  - vars: {case: weighted}
    threshold: 0.75
    assert: [{$ref: "#/assertionTemplates/red"}, {$ref: "#/assertionTemplates/big"}]
  - vars: {case: weightless}
    assert: [{$ref: "#/assertionTemplates/big"}, {type: contains, value: never, weight: 0}]
  - vars: {case: set}
    assert:
      - {type: assert-set, assert: [{$ref: "#/assertionTemplates/red"}, {type: not-contains, value: small}]}
