name: capitals
repetitions: 3
metrics: [exact-match, {name: contains, weight: 2}, {type: regex, value: "{{ metadata.start }}"}]
samples:
  - {id: fr, input: "Capital of France?", expected_output: Paris, metadata: {tags: [europe], start: P, cluster: eu}}
  - {input: {country: Peru}, expected_output: Lima, metadata: {start: L, cluster: am}}
