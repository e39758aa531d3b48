providers: [openai:chat:small]
prompts: ["Say: {{text}}"]
defaultTest:
  assert: [{type: not-contains, value: secret}]
tests: file://tests.csv
