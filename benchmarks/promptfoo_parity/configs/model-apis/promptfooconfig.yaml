providers:
  - id: openai:chat:small
    label: chat
    config: {temperature: 0.3, max_tokens: 50, top_p: 0.9, seed: 7, stop: [END], passthrough: {top_k: 4}}
  - id: openai:chat:o3-mini
    label: reasoner
    config: {temperature: 0.3, max_completion_tokens: 70, reasoning_effort: low}
  - id: openai:responses:large
    label: responses
    config: {temperature: 0.2, max_output_tokens: 60, instructions: Be brief}
  - id: anthropic:messages:claude-mock
    label: claude
    config: {temperature: 0.4, max_tokens: 80}
  - id: azure:chat:my-deployment
    label: azure
    config: {apiBaseUrl: "{{ env.MOCK }}", apiKey: "{{ env.MOCK_KEY }}", apiVersion: "2024-10-21", temperature: 0.1}
  - id: ollama:chat:llama:8b
    label: ollama
    config: {temperature: 0.5, num_predict: 40}
  - id: groq:open-model
    label: groq
    config: {apiBaseUrl: "{{ env.MOCK }}/groq/v1", apiKeyEnvar: MOCK_KEY, headers: {X-Team: evals}}
  - openai:gpt-4o-mini
prompts:
  - "Capital of {{country}}?"
  - '[{"role": "system", "content": "Be {{mood}}."}, {"role": "user", "content": "Where is {{country}}?"}]'
defaultTest:
  vars: {mood: kind}
  assert: [{type: contains, value: FRANCE}]
tests:
  - vars: {country: [France, 'the "North"', BREAK]}
