providers:
  - {id: file://provider.ts, label: typed, config: {marker: '!'}}
  - {id: file://provider.cjs, label: data}
prompts: [file://prompt.mjs]
tests:
  - vars: {case: metadata, topic: tea}
    assert: [{type: javascript, value: "context.metadata?.source === 'typed'"}]
  - vars: {case: data, topic: file://topic.cjs}
    assert: [{type: javascript, value: "output.prompt === 'About topic of data, data'"}]
  - vars: {case: error, topic: BREAK}
    assert: [{type: contains, value: About}]
  - file://tests.cjs
