suite: classifier
repeat: 3
seed: 1
providers:
  - {id: sentiment, type: exec, command: python3 classify.py}
prompts:
  - "{{ review }}"
defaults:
  assert:
    - {type: label, value: "{{ sentiment }}", labels: [positive, neutral, negative]}
tests: file://reviews.csv
gate:
  min_pass_rate: 0.5
