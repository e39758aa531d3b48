providers: [openai:chat:small]
prompts: ["Say: {{text}}"]
tests:
  - {vars: {text: [short, much too long], most: 6}, assert: [{type: javascript, value: "output.length < {{most}}"}]}
  - {vars: {text: [ab, abcdef]}, assert: [{type: javascript, value: "output.length / 10", threshold: 0.5}]}
  - {vars: {text: [Al, Bo], wanted: Al}, assert: [{type: javascript, value: "file://checks.cjs:names"}]}
  - vars: {text: ['{"n": 1}', '{"n": 2}']}
    assert:
      - type: javascript
        value: |
          const { n } = JSON.parse(output);
          return { pass: n > 1, score: n / 2, reason: "counted" };
