providers: [openai:chat:small, echo]
prompts:
  - file://prompts/*.txt
  - file://prompts/chat.json
  - {id: file://prompts/chat.yaml, label: yaml-chat}
  - prompts/notes.md
  - {raw: "{# unseen #}Inline, on {{topic}}", label: inline}
tests:
  - vars: {topic: [tides, "a \"quoted\"\nline"]}
    assert: [{type: icontains, value: tides}]
