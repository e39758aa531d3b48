providers: [openai:chat:small]
prompts: ["Say: {{text}}"]
tests:
  - {vars: {case: 1, text: ['{"a": 1}', '{a: 1}', "3"]}, assert: [{type: is-json}]}
  - {vars: {case: 2, text: ['{"age": 3}', '{"age": "3"}']}, assert: [{type: is-json, value: file://person.json}]}
  - {vars: {case: 3, text: ['So {"a": 1}.', "see [1]", '[{"a": 1}]']}, assert: [{type: contains-json}]}
  - vars: {case: 4, text: ['Here: {"name": "Al"}', 'Here: {"age": 3}']}
    assert: [{type: contains-json, value: {type: object, required: [name]}}]
  - {vars: {case: 5, text: ['{"b": [1, 2], "a": true}', '{"a": true}']}, assert: [{type: equals, value: {a: true, b: [1, 2]}}]}
  - {vars: {case: 6, text: ["{}", plain]}, assert: [{type: not-is-json}]}
  - vars: {case: 7, text: ['{"a": 1, "b": 2}', '{"a": 1}']}
    assert: [{type: is-json, value: {type: object, dependencies: {a: [b]}}}]
