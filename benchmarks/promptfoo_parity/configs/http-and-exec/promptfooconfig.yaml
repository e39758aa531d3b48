providers:
  - id: http
    label: post
    config:
      url: "{{ env.MOCK }}/app/ask"
      method: POST
      headers: {Authorization: "Bearer {{ env.MOCK_KEY }}", X-Team: "{{team}}"}
      body: {question: "{{prompt}}", count: "{{count}}", user: "{{ user | dump }}", fixed: [1, true], cost: "${x}"}
      transformResponse: json.data.answers[0]
  - id: http
    label: text-body
    config:
      url: "{{ env.MOCK }}/app/{{team}}"
      method: PUT
      headers: {Content-Type: application/json}
      body: '{"question": "{{prompt}}"}'
      transformResponse: json?.data?.answers[0]
  - id: http
    label: get
    config: {url: "{{ env.MOCK }}/app/find", method: GET, queryParams: {q: "{{prompt}}"}, transformResponse: text}
  - {id: "exec: python3 script.py --loud", label: script, config: {mark: "!"}}
prompts: ["About {{topic}}"]
defaultTest:
  vars: {team: evals, count: 3, user: {name: Al}}
  assert: [{type: contains, value: TEA}]
tests:
  - vars: {topic: [tea & jam, 'a "quote"']}
