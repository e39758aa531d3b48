[{resourceSpans: [{resource: {}, scopeSpans: [{scope: {name: app}, spans: [{traceId: 00000001abababababababababababab,
                spanId: '0000000000000001', parentSpanId: '', name: span, kind: 3, startTimeUnixNano: '1772323200000000000',
                endTimeUnixNano: '1772323205000000000', attributes: [{key: http.route, value: {stringValue: /chat}}],
                status: {}}, {traceId: 00000001abababababababababababab, spanId: '0000000000000002', parentSpanId: '0000000000000001',
                name: span, kind: 3, startTimeUnixNano: '1772323200000000000', endTimeUnixNano: '1772323204000000000',
                attributes: [{key: gen_ai.operation.name, value: {stringValue: invoke_agent}}], status: {}}, {traceId: 00000001abababababababababababab,
                spanId: '0000000000000003', parentSpanId: '0000000000000002', name: span, kind: 3, startTimeUnixNano: '1772323200000000000',
                endTimeUnixNano: '1772323201000000000', attributes: [{key: gen_ai.operation.name, value: {stringValue: chat}},
                  {key: gen_ai.provider.name, value: {stringValue: openai}}, {key: gen_ai.request.model, value: {
                      stringValue: small}}, {key: gen_ai.usage.input_tokens, value: {intValue: '20'}}, {key: gen_ai.usage.output_tokens,
                    value: {intValue: '5'}}, {key: gen_ai.input.messages, value: {stringValue: '[{"role": "system",
                        "parts": [{"type": "text", "content": "Be brief."}]}, {"role": "user", "parts": [{"type":
                        "text", "content": "Where is order 7?"}]}]'}}, {key: gen_ai.output.messages, value: {stringValue: '[{"role":
                        "assistant", "parts": [{"type": "text", "content": "Checking."}, {"type": "tool_call", "id":
                        "c1", "name": "lookup", "arguments": {"order": 7}}]}]'}}], status: {}}, {traceId: 00000001abababababababababababab,
                spanId: '0000000000000004', parentSpanId: '0000000000000002', name: span, kind: 3, startTimeUnixNano: '1772323201000000000',
                endTimeUnixNano: '1772323202000000000', attributes: [{key: gen_ai.operation.name, value: {stringValue: execute_tool}},
                  {key: gen_ai.tool.name, value: {stringValue: lookup}}, {key: gen_ai.tool.call.id, value: {stringValue: c1}}],
                status: {}}, {traceId: 00000001abababababababababababab, spanId: '0000000000000005', parentSpanId: '0000000000000002',
                name: span, kind: 3, startTimeUnixNano: '1772323202000000000', endTimeUnixNano: '1772323203000000000',
                attributes: [{key: gen_ai.operation.name, value: {stringValue: chat}}, {key: gen_ai.provider.name,
                    value: {stringValue: openai}}, {key: gen_ai.request.model, value: {stringValue: small}}, {key: gen_ai.usage.input_tokens,
                    value: {intValue: '20'}}, {key: gen_ai.usage.output_tokens, value: {intValue: '5'}}, {key: gen_ai.input.messages,
                    value: {stringValue: '[{"role": "system", "parts": [{"type": "text", "content": "Be brief."}]},
                        {"role": "user", "parts": [{"type": "text", "content": "Where is order 7?"}]}, {"role":
                        "assistant", "parts": [{"type": "tool_call", "id": "c1", "name": "lookup", "arguments":
                        {"order": 7}}]}, {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response":
                        "shipped"}]}]'}}, {key: gen_ai.output.messages, value: {stringValue: '[{"role": "assistant",
                        "parts": [{"type": "text", "content": "It has shipped."}]}]'}}], status: {}}]}]}]}]
---
[{resourceSpans: [{resource: {}, scopeSpans: [{scope: {name: app}, spans: [{traceId: 00000002abababababababababababab,
                spanId: '0000000000000001', parentSpanId: '', name: span, kind: 3, startTimeUnixNano: '1772323200000000000',
                endTimeUnixNano: '1772323201000000000', attributes: [{key: openinference.span.kind, value: {stringValue: LLM}},
                  {key: session.id, value: {stringValue: s}}, {key: llm.token_count.prompt, value: {intValue: '9'}},
                  {key: llm.invocation_parameters, value: {stringValue: '{"model":"m"}'}}, {key: llm.input_messages.0.message.role,
                    value: {stringValue: user}}, {key: llm.input_messages.0.message.content, value: {stringValue: 'password:
                        a1b2c3d4'}}, {key: llm.output_messages.0.message.tool_calls.0.tool_call.function.name, value: {
                      stringValue: lookup}}], status: {}}, {traceId: 00000003abababababababababababab, spanId: '0000000000000001',
                parentSpanId: '', name: span, kind: 3, startTimeUnixNano: '1772323200000000000', endTimeUnixNano: '1772323201000000000',
                attributes: [{key: gen_ai.operation.name, value: {stringValue: chat}}, {key: gen_ai.provider.name,
                    value: {stringValue: openai}}, {key: gen_ai.request.model, value: {stringValue: small}}, {key: gen_ai.usage.input_tokens,
                    value: {intValue: '20'}}, {key: gen_ai.usage.output_tokens, value: {intValue: '5'}}], status: {}}]}]}]},
  {resourceLogs: [{scopeLogs: [{logRecords: [{traceId: 00000003abababababababababababab, spanId: '0000000000000001',
                timeUnixNano: '1772323200000000000', eventName: gen_ai.user.message, body: {kvlistValue: {values: [
                      {key: content, value: {stringValue: hi}}]}}, attributes: []}, {traceId: 00000003abababababababababababab,
                spanId: '0000000000000001', timeUnixNano: '1772323200000000001', eventName: gen_ai.choice, body: {
                  kvlistValue: {values: [{key: finish_reason, value: {stringValue: stop}}, {key: message, value: {
                          kvlistValue: {values: [{key: content, value: {stringValue: hello}}]}}}]}}, attributes: []}]}]}]}]
