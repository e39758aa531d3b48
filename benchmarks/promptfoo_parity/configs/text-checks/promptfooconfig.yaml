description: Each check on text, passing and failing
providers: [openai:chat:small]
prompts: ["Say: {{text}}"]
tests:
  - {vars: {text: [Paris, paris]}, assert: [{type: equals, value: Paris}]}
  - {vars: {text: ["1.1", "1.10"]}, assert: [{type: equals, value: 1.10}]}
  - {vars: {text: [It is 30 days, It is 3 days], days: 30}, assert: [{type: contains, value: "{{days}} days"}]}
  - {vars: {text: [SORRY, fine]}, assert: [{type: not-icontains, value: sorry}]}
  - {vars: {text: [red blue, red]}, assert: [{type: contains-all, value: [red, blue]}]}
  - {vars: {text: [A B, "x, y", x]}, assert: [{type: icontains-any, value: 'a b, "x, y"'}]}
  - {vars: {text: [tea and jam, tea], wanted: "tea, jam"}, assert: [{type: contains-all, value: "{{wanted}}"}]}
  - {vars: {text: [Hello there, Oh Hello]}, assert: [{type: starts-with, value: Hello}]}
  - {vars: {text: ["123", "١٢٣", "12a"]}, assert: [{type: regex, value: '^\d+$'}]}
  - {vars: {text: [café, cafe, "a$]"]}, assert: [{type: regex, value: '\bcaf\b|[\]$]{2}'}]}
  - {vars: {text: [sitten, sitting]}, assert: [{type: levenshtein, value: kitten, threshold: 2}]}
  - {vars: {text: [abcdef, abcdefghij]}, assert: [{type: levenshtein, value: abc}]}
  - {vars: {text: [one two, one two three four]}, assert: [{type: word-count, value: {min: 1, max: 3}}]}
  - {vars: {text: [one two, one]}, assert: [{type: word-count, value: 2}]}
  - vars: {text: [the cat sat on a mat, the dog sat by a log]}
    assert: [{type: rouge-l, value: the cat sat on the mat}, {type: latency, threshold: 60000}]
