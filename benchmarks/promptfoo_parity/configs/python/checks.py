def get_assert(output, context):
    assert context["vars"]["wanted"] in output
    return True


def share(output, context):
    return len(output) / context["config"]["of"]
