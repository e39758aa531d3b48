def call_api(prompt, options, context):
    if prompt == "raise":
        raise RuntimeError("broken")
    if prompt == "refuse":
        return {"error": "no quota"}
    if prompt == "data":
        return {"output": {"sources": ["a.txt"]}}
    text = f"{options.get('config', {}).get('greeting', 'Hi')} {context['vars']['text']}"
    return {"output": text, "tokenUsage": {"total": 3, "prompt": 1, "completion": 2}}


async def later(prompt, options, context):
    return call_api(prompt, options, context)
