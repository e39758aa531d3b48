import json


def get_transform(output, context):
    return str(json.loads(output)["size"])
