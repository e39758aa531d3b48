config: {providers: [{id: m, config: {temperature: 0}}]}
results:
  version: 3
  stats: {successes: 1, failures: 1}
  results:
    - {success: true, score: 1, latencyMs: 5, cost: 0.1, promptIdx: 0, testIdx: 0, prompt: {label: p}, provider: {id: m}, vars: {q: 1},
       response: {output: x, tokenUsage: {prompt: 9, completion: 5}}, gradingResult: {pass: true}, testCase: {description: d, metadata: {topic: t}}}
    - {success: false, score: 0, failureReason: 1, promptIdx: 0, testIdx: 1, prompt: {label: p}, provider: {id: m}, vars: {q: 2},
       gradingResult: {pass: false, componentResults: [{pass: false, metadata: {graderError: true}}]}, testCase: {threshold: 0.5}}
---
status: success
eval: {task: t, model: m, config: {epochs: 2}, dataset: {sample_ids: [a, b]}}
plan: {}
results: {scores: [{name: match, scorer: match, metrics: {accuracy: {value: 0.5}, stderr: {params: {cluster: topic}}}}]}
samples:
  - {id: a, epoch: 1, input: a, total_time: 1.5, scores: {match: {value: C}}, metadata: {topic: t}, model_usage: {m: {input_tokens: 9, output_tokens: 5}}}
  - {id: b, epoch: 2, input: b, scores: {match: {value: 0.5}}, metadata: {topic: u}, error: {message: broke}}
---
- {doc_id: 0, doc: {q: 1}, filtered_resps: [], filter: strict, metrics: [em], em: 1}
- {doc_id: 1, doc: {q: 2}, filtered_resps: [], filter: strict, metrics: [em], em: 0}
---
task_name: a
trial_name: a.1
agent_info: {name: x, model_info: {name: m}}
agent_result: {cost_usd: 1, n_input_tokens: 5}
config: {agent: {model_name: m}}
verifier_result: {rewards: {reward: 1}}
---
n_resolved: 1
results:
  - {task_id: a, trial_name: a.1, is_resolved: true, failure_mode: unset, total_input_tokens: 9}
  - {task_id: b, trial_name: b.1, is_resolved: null, failure_mode: parse_error}
---
- {task_id: 0, trial: 0, reward: 1, info: {}, traj: []}
- {task_id: 1, trial: 1, reward: 0, info: {error: broke}, traj: []}
---
info: {num_trials: 2, agent_info: {llm: m}}
tasks: [{id: a}, {id: b}]
simulations: [{task_id: a, trial: 0, duration: 1.5, agent_cost: 0.1, termination_reason: user_stop, reward_info: {reward: 1}}]
---
name: f
cases: [{name: "a [1/2]", source_case_name: a, task_duration: 0.5, assertions: {ok: {value: true}}, scores: {s: {value: 0.5}}}]
failures: [{name: "a [2/2]", source_case_name: a, error_message: broke}]
---
- {system: x, case: a, trial: 0, score: 0.5, latency_ms: 5, cost_usd: 0.1, tags: [t], metadata: {topic: t}}
- {system: y, case: a, trial: 0, score: 1, latency_ms: 6, cost_usd: 0.2, error: null}
