description: Where the two tools are meant to disagree
providers: [openai:chat:small]
prompts: ["Say: {{text}}"]
defaultTest:
  options: {provider: "openai:chat:judge"}
tests:
  - {vars: {differs: empty answer, text: ""}, assert: [{type: not-contains, value: sorry}]}
  - {vars: {differs: outer whitespace, text: " Paris "}, assert: [{type: equals, value: Paris}]}
  - {vars: {differs: check raises, text: a}, assert: [{type: python, value: "1 / 0"}]}
  - {vars: {differs: judge unreadable, text: GARBLED}, assert: [{type: llm-rubric, value: Is polite}]}
  - {vars: {differs: data is no template, text: "{{ 7 * 7 }}"}, assert: [{type: contains, value: "7 * 7"}]}
