providers:
  - id: openai:chat:small
    config:
      response_format:
        type: json_schema
        json_schema: {name: city, strict: true, schema: {type: object, properties: {city: {type: string}}}}
prompts: ['Say: {"city":"{{city}}"}']
defaultTest:
  vars: {city: [Oslo, Lima]}
tests:
  - {vars: {case: js}, assert: [{type: javascript, value: "output.city === 'Oslo'"}]}
  - {vars: {case: python}, assert: [{type: python, value: "output['city'] == 'Lima'"}]}
