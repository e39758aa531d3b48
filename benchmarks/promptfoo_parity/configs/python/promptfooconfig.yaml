providers:
  - {id: file://app.py, label: plain, config: {greeting: Hello}}
  - {id: "file://app.py:later", label: async}
prompts: ["{{text}}"]
tests:
  - {vars: {case: 1, text: [Ann, Bartholomew, raise, refuse]}, assert: [{type: python, value: "len(output) < 12"}]}
  - {vars: {case: 2, text: [Al, Bo], wanted: Al}, assert: [{type: python, value: file://checks.py}]}
  - {vars: {case: 3, text: [Al, Alexandra]}, assert: [{type: python, value: "file://checks.py:share", threshold: 0.5, config: {of: 20}}]}
  - {vars: {case: 4, text: [Al, Bo]}, assert: [{type: python, value: "0.1 * output.count('A')"}]}
  - {vars: {case: 5, text: [Al, Bo]}, assert: [{type: not-python, value: "'Al' in output"}]}
  - {vars: {case: 6, text: data}, assert: [{type: python, value: "'sources' in output and 'a.txt' not in output"}]}
  - vars: {case: 7, text: [Al, Bo]}
    assert:
      - type: python
        value: |
          if context["prompt"] == "Al":
              return {"pass": True, "score": 0.2, "reason": "short"}
          return json.dumps({"pass": False, "score": 0.9, "reason": "long"})
