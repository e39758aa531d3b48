vars: {ending: "."}
assert: [{type: not-contains, value: bad}]
