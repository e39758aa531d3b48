import json
import sys

_, flag, prompt, options, context = sys.argv
print(" ", prompt.upper() if flag == "--loud" else prompt, json.loads(options)["config"]["mark"])
print(json.loads(context)["vars"]["count"])
