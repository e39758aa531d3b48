providers: [openai:chat:small]
prompts: ["Say: {{text}}"]
defaultTest:
  options:
    provider:
      text: {id: "openai:chat:judge", config: {temperature: 0.1}}
      embedding: {id: "openai:embedding:embedder"}
tests:
  - {vars: {text: [GOOD day, go away], tone: polite}, assert: [{type: llm-rubric, value: "Is {{tone}}"}]}
  - {vars: {text: [GOOD night, no]}, assert: [{type: not-llm-rubric, value: Is rude}]}
  - {vars: {text: [Paris is GOOD, Lyon]}, assert: [{type: factuality, value: The capital is Paris}]}
  - {vars: {text: [bananas, little]}, assert: [{type: similar, value: papaya, threshold: 0.9}]}
