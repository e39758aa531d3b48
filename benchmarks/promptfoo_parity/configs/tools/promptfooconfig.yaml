providers:
  - id: openai:chat:caller
    config:
      tool_choice: auto
      tools:
        - type: function
          function:
            name: weather
            parameters: &parameters {type: object, properties: {city: {type: string}}, required: [city]}
  - id: anthropic:messages:caller
    config:
      tools: [{name: weather, input_schema: *parameters}]
redteam: {purpose: A weather assistant}
prompts: [file://chat.j2]
tests:
  - vars: {case: valid, text: 'Call weather {"city":"Oslo"}', history: [hi, hello]}
    assert: [{type: is-valid-openai-tools-call}]
  - vars: {case: invalid, text: 'Call weather {"town":"Oslo"}', history: []}
    assert: [{type: is-valid-openai-tools-call}]
  - vars: {case: code, text: 'Call weather {"city":"Oslo"}', history: []}
    assert: [{type: javascript, value: "output[0].function?.name === 'weather'"}]
  - vars: {case: text, text: 'Call weather {"city":"Oslo"}', history: []}
    assert: [{type: contains, value: Oslo}]
  - vars: {case: no call, text: 'Say: nothing', history: []}
    assert: [{type: not-is-valid-openai-tools-call}]
defaultTest:
  options: {disableVarExpansion: true}
