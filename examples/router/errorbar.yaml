suite: router
# Remove the seed for new luck in every run.
seed: 2
providers:
  - {id: router, type: python, function: "router.py:route"}
prompts:
  - |-
    Choose one team: billing, shipping, account, returns or security.
    {{ ticket }}
defaults:
  assert:
    - {type: equals, value: "{{ team }}"}
tests: file://tickets.csv
