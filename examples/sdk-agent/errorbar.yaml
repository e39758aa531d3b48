# pip install openai && errorbar run
suite: sdk-agent
providers:
  - {id: agent, type: python, function: "agent.py:answer", price: {input: 2, output: 8}}

tests:
  - id: delivered
    vars: {input: "Has order 1001 arrived?"}
    assert:
      - {type: tool-call, value: look_up, arguments: {order: "1001"}}
      - {type: icontains, value: delivered}
  - id: on-its-way
    vars: {input: "Where is order 1002?"}
    assert:
      - {type: tool-call, value: look_up, arguments: {order: "1002"}}
      - {type: not-icontains, value: delivered}
  - id: no-number
    vars: {input: "Where is my order?"}
    assert:
      - {type: not-tool-call, value: look_up}
