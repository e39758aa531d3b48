suite: rag
repeat: 5
seed: 1
providers:
  - {id: pipeline, type: python, function: "pipeline.py:answer"}
prompts:
  - "{{ question }}"
defaults:
  assert:
    - {type: hit-at-k, value: ["{{ document }}"], k: 3}
    - {type: mrr, value: ["{{ document }}"], threshold: 0.5}
    - {type: answer-containment, value: "{{ fact }}", k: 3}
    - {type: citations}
    - {type: icontains, value: "{{ fact }}"}
tests: file://questions.csv
gate:
  min_pass_rate: 0.5
