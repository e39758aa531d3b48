- vars: {text: file://texts/a.txt, ending: ""}
  assert: [{type: equals, value: a good text}]
- vars:
    text: |
      a block
  assert: [{type: equals, value: a block.}]
- vars: {text: bad but allowed}
  options: {disableDefaultAsserts: true}
  assert: [{type: contains, value: allowed}]
