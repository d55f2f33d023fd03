"""The entry point that plain_cpu-0.dist-info declares. vLLM calls it before its platforms can be imported."""


def register():
    return "plain_platform.PlainPlatform"
