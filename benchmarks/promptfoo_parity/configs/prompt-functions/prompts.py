def plain(context):
    return f"Explain {context['vars']['topic']}" + "!" * context["vars"]["level"]


def chat(context):
    return [
        {"role": "system", "content": f"You are {context['provider']['label']}."},
        {"role": "user", "content": context["vars"]["topic"]},
    ]
