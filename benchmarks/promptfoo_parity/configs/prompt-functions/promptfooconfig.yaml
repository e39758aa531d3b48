providers: [{id: "openai:chat:small", label: small, config: {temperature: 0.6}}]
prompts: ["file://prompts.py:plain", "file://prompts.py:chat"]
tests:
  - vars: {topic: [tides, winds], level: 2}
    assert: [{type: contains, value: TIDES}]
