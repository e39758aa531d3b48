suite: agent
repeat: 5
seed: 1
providers:
  - {id: agent, type: python, function: "agent.py:reply", side_effects: true}
  # A model gets the tools below, and errorbar answers its calls:
  # - {id: model, type: openai, model: my-model}

tools:
  - name: look_up
    description: The status of an order.
    parameters: &order {type: object, properties: {order: {type: string}}, required: [order]}
    result: delivered
  - {name: refund, description: Refund an order that was delivered., parameters: *order, result: done}

x-refunded: &refunded
  - type: tool-calls
    order: exact
    value:
      - {name: look_up}
      - {name: refund, arguments: {order: "{{ order }}"}}
x-only-looked: &only-looked
  - {type: tool-call, value: look_up, arguments: {order: "{{ order }}"}}
  - {type: not-tool-call, value: refund}

tests:
  - {id: refund, vars: {input: "Please refund order 1001.", order: "1001"}, assert: *refunded}
  - {id: refund-broken, vars: {input: "1002 is broken, so refund it.", order: "1002"}, assert: *refunded}
  - {id: status, vars: {input: "Where is order 1003?", order: "1003"}, assert: *only-looked}
  - id: too-early
    vars: {input: "I want a refund for 2001.", order: "2001"}
    tool_results: {look_up: on its way}
    assert: *only-looked
    must_pass: 5 of 5
  - id: asks-first
    vars: {order: "1004"}
    turns:
      - user: "I would like a refund."
        assert: [{type: icontains, value: "which order"}]
      - user: "It is {{ order }}."
    assert: *refunded

gate:
  min_pass_rate: 0.3
