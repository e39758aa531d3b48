model: m
choices:
  - finish_reason: tool_calls
    message: {content: "<think>a</think>b", reasoning: r, tool_calls: [{id: c, type: function, function: {name: f, arguments: '{"a": 1}'}}]}
usage: {prompt_tokens: 9, completion_tokens: 5, total_tokens: 14, cost: 0.1, prompt_tokens_details: {cached_tokens: 2}}
---
status: completed
output:
  - {type: reasoning, summary: [{type: summary_text, text: r}]}
  - {type: message, role: assistant, content: [{type: output_text, text: a}]}
  - {type: function_call, call_id: c, name: f, arguments: "{}"}
usage: {input_tokens: 9, output_tokens: 5, output_tokens_details: {reasoning_tokens: 2}}
---
type: message
stop_reason: tool_use
content: [{type: thinking, thinking: r, signature: s}, {type: text, text: a}, {type: tool_use, id: c, name: f, input: {a: 1}}]
usage: {input_tokens: 9, output_tokens: 5, cache_read_input_tokens: 2}
---
data: [{index: 0, embedding: [0.5, 1]}]
usage: {prompt_tokens: 2}
---
error: {message: Slow down., type: rate_limit_error, code: 429, metadata: {raw: '{"error": {"code": "x"}}'}}
---
output: a
cost_usd: 0.1
scores: {tone: 0.5}
usage: {input_tokens: 9, output_tokens: 5}
retrieved: [t, 2, {id: a, text: t}]
trajectory:
  - {role: assistant, tool_calls: [{id: c, function: {name: f, arguments: '{"a": 1}'}}]}
  - {role: tool, tool_call_id: c, content: [{type: text, text: found}]}
  - {role: assistant, content: [{type: tool_use, id: d, name: g, input: {}}]}
