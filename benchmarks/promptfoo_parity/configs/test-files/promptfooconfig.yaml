providers: [file://providers.yaml]
prompts: ["Say: {{text}}{{ending}}"]
defaultTest: file://default.yaml
tests:
  - file://tests/*.yaml
  - file://tests/more.jsonl
  - file://tests/more.json
  - vars: vars.yaml
  - vars: {text: file://texts/*.txt}
  - vars: {text: [a good text, a good test]}
    assert: [{type: contains, value: file://wanted.txt}]
  - vars: {text: file://vars.yaml}
    assert: [{type: contains, value: '{"text":'}]
