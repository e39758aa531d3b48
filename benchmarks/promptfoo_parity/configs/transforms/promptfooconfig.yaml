providers:
  - id: openai:chat:plain
  - {id: openai:chat:trimmed, transform: "output.replace('DROP ', '')"}
  - id: http
    label: parsed
    config:
      url: '{{ env.MOCK }}/app'
      method: POST
      headers: {Content-Type: application/json}
      body: {question: '{{prompt}}'}
      transformResponse: "(json) => ({output: json.data.answers.join('|')})"
prompts: ['Say: {{text}}']
tests:
  - vars: {case: provider, text: DROP kept}
    assert: [{type: equals, value: kept}]
  - vars: {case: assertion, text: '{"city": "Oslo", "size": 3}'}
    assert:
      - {type: equals, value: Oslo, transform: JSON.parse(output).city}
      - {type: javascript, value: output.size === 3, transform: JSON.parse(output)}
      - {type: not-contains, value: size, transform: file://reshape.mjs}
      - {type: equals, value: '3', transform: file://reshape.py}
  - vars: {case: test, text: '{"tags": ["a", "b"]}', transformed: true}
    options: {transform: JSON.parse(output)}
    assert:
      - {type: python, value: "output['tags'] == ['a', 'b']"}
      - {type: equals, value: a+b+test, transform: "[...output.tags, context.vars.case].join('+')"}
      - type: is-json
  - vars: {case: failing, text: '{"tags": []}', transformed: true}
    options:
      transform: |
        const { tags } = JSON.parse(output)
        return `count ${tags.length}`
    assert: [{type: contains, value: count 1}]
